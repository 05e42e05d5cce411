"""The names that a request may give as its `model`."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from ovbatch_api.services import Server

router = APIRouter(tags=["direct"])


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "ovbatch"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/v1/models")
def list_models(server: Server) -> ModelList:
    """The served models, and those aliases that are one name and no pattern."""
    catalogue = server.catalogue()
    exact = [a.pattern for a in catalogue.aliases if a.model in catalogue.models and set(a.pattern).isdisjoint("*?[")]
    names = dict.fromkeys([*catalogue.models, *exact])
    return ModelList(data=[Model(id=name, created=server.started_at) for name in names])


@router.get("/v1/models/{model:path}")
def retrieve_model(model: str, server: Server) -> Model:
    """The model that answers to a name."""
    return Model(id=server.catalogue().find(model).model, created=server.started_at)
