"""Users' files, read into a stream of records."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ovbatch_core.errors import RowError
from ovbatch_core.literals import InputFormat, RowKind
from ovbatch_core.rows import Fields

# Five times War and Peace. Parsed, the worst line of this length still takes less than half a gigabyte.
MAX_ROW_CHARACTERS = 16_000_000
MAX_COLUMNS = 2_000

Warn = Callable[[str], None]


class Record(NamedTuple):
    """One row of a file, before anything is known of its meaning. An unreadable one keeps what was legible."""

    line: int
    fields: Fields
    error: RowError | None = None
    typed: tuple[Any, int] | None = None  # an Arrow batch of the columns that JSON cannot hold, and its row in it
    renamed: Mapping[str, str] = {}  # the file's own name for each field that has another here


class Reading(BaseModel):
    """What the user has said about a file, where the file itself does not tell."""

    model_config = ConfigDict(frozen=True)

    format: InputFormat | None = None
    encoding: str | None = None
    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n\x00]$')
    quotes: bool = True
    columns: tuple[str, ...] | None = None  # names the columns of a table that has no header
    text_column: str | None = None
    id_column: str | None = None
    kind: RowKind | None = None
    template: str | None = None
    system: str | None = None
    limit: int | None = Field(default=None, ge=1)
