"""Users' files, read into a stream of records."""

from dataclasses import dataclass

from ovbatch_core.errors import RowError
from ovbatch_core.rows import Fields


@dataclass(frozen=True)
class Record:
    """One row of a file, before anything is known of its meaning. An unreadable one keeps what was legible."""

    line: int
    fields: Fields
    error: RowError | None = None
