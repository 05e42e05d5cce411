"""The parts of OpenAI's replies that files and batches share."""

from collections.abc import Sequence
from typing import Generic, Literal, Protocol, TypeVar, runtime_checkable

from pydantic import BaseModel


@runtime_checkable
class _Identified(Protocol):
    id: str


Entry = TypeVar("Entry", bound=_Identified)


class Page(BaseModel, Generic[Entry], arbitrary_types_allowed=True):
    object: Literal["list"] = "list"
    data: list[Entry]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, entries: Sequence[Entry], *, has_more: bool) -> "Page[Entry]":
        first_id, last_id = (entries[0].id, entries[-1].id) if entries else (None, None)
        return cls(data=list(entries), first_id=first_id, last_id=last_id, has_more=has_more)


class Deleted(BaseModel):
    id: str
    object: Literal["file", "batch"]
    deleted: bool = True
