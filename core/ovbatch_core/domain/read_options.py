"""What the user has said about how to read a file."""

from collections.abc import Callable

from pydantic import BaseModel, ConfigDict, Field

from ovbatch_core.constants import InputFormat, RowKind

Warn = Callable[[str], None]


class ReadOptions(BaseModel):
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
