"""The options for reading an input file."""

from collections.abc import Callable

from pydantic import BaseModel, ConfigDict, Field

from ovbatch_core.constants import InputKind

Warn = Callable[[str], None]


class ReadOptions(BaseModel):
    """The user's overrides, for what cannot be detected from the file itself."""

    model_config = ConfigDict(frozen=True)

    format: str | None = None  # a key of readers.READERS
    encoding: str | None = None
    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n\x00]$')
    quotes: bool = True
    columns: tuple[str, ...] | None = None  # names the columns of a table that has no header
    text_column: str | None = None
    id_column: str | None = None
    choices_column: str | None = None
    query_column: str | None = None
    document_column: str | None = None
    gold_column: str | None = None
    group_by: str | None = None
    kind: InputKind | None = None
    template: str | None = None
    system: str | None = None
    sheet: str | None = None
    query: str | None = None  # SQL, for an input that is a database
    file_column: str | None = None  # a new column, for the name of each row's file
    limit: int | None = Field(default=None, ge=1)
