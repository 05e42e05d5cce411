"""A row of input, from the record that a reader makes to the row that a worker runs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any, NamedTuple

from ovbatch_core.domain.results import Result
from ovbatch_core.errors import RowError

Fields = dict[str, Any]

# Where a row keeps a copy of the cells that --gold-column and --group-by name, whatever becomes of their columns.
GOLD, GROUP = "ovbatch.gold", "ovbatch.group"
# How the harness tells `--precision auto` the lists of lengths by which its metrics divide a row's logprobs. Any other
# value, such as null, says that they are used outside the row, and so must be exact.
LENGTHS = "ovbatch.lengths"


def place_of(line: int, origin: str | None) -> str:
    """Where a message says that a row stands."""
    return origin or f"line {line}"


@dataclass(frozen=True)
class ReusedResult:
    """What an earlier job answered to the same request. It stands if the worker has the same model."""

    fingerprint: str
    result: Result


@dataclass(frozen=True)
class Row:
    """One row of a job's input, as the user gave it."""

    number: int  # from 0, as in the results
    line: int  # from 1, as in the user's file
    fields: Fields
    earlier: ReusedResult | None = None
    origin: str | None = None

    @property
    def place(self) -> str:
        return place_of(self.line, self.origin)


class Record(NamedTuple):
    """One row of a file, before anything is known of its meaning. An unreadable one keeps what was legible."""

    line: int
    fields: Fields
    error: RowError | None = None
    typed: tuple[Any, int] | None = None  # an Arrow batch of the columns that JSON cannot hold, and its row in it
    renamed: Mapping[str, str] = {}  # the file's own name for each field that has another here
    origin: str | None = None  # where its line does not say enough, as in "part-2.csv, line 7"

    @property
    def place(self) -> str:
        return place_of(self.line, self.origin)


def records_from(line: int, rows: Iterable[Fields], typed: Any = None) -> Iterator[Record]:
    """Of sound rows on consecutive lines. Calling Record for each would take longer than parsing it."""
    places = repeat(None) if typed is None else zip(repeat(typed), count())
    values = zip(count(line), rows, repeat(None), places, repeat({}), repeat(None))
    return map(tuple.__new__, repeat(Record), values)


# Five times War and Peace. Parsed, the worst line of this length still takes less than half a gigabyte.
MAX_ROW_CHARACTERS = 16_000_000


MAX_COLUMNS = 2_000


@dataclass(frozen=True)
class Fault:
    line: int
    code: str
    message: str
    origin: str | None = None

    def __str__(self) -> str:
        return f"{place_of(self.line, self.origin)}: {self.message}"
