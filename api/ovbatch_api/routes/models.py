"""The names that a request may give as its `model`."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from ovbatch_api.state import State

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
def list_models(server: State) -> ModelList:
    """The served models, and those aliases that are one name and no pattern."""
    served_models = server.served_models()
    aliases = (alias.pattern for alias in served_models.aliases if alias.model in served_models.models)
    exact = [pattern for pattern in aliases if set(pattern).isdisjoint("*?[")]
    names = dict.fromkeys([*served_models.models, *exact])
    return ModelList(data=[Model(id=name, created=server.started_at) for name in names])


@router.get("/v1/models/{model:path}")
def retrieve_model(model: str, server: State) -> Model:
    """The model that answers to a name."""
    return Model(id=server.served_models().find(model).model, created=server.started_at)
