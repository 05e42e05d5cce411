"""Pairs the rows of two jobs by id, or else by place, and refuses jobs whose rows are not the same."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from ovbatch_core.errors import UnavailableError, UsageError
from ovbatch_core.json_codec import as_text
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.protocol.sampling import OPTIONS
from ovbatch_core.writers.outcomes import RowOutcome

_JOBS = ("first", "second")
_SAME_KEY = "one.id = other.id AND one.place = other.place"


class Pairing:
    """Rows that share an id, or have none, are paired in their order. It holds them in a temporary database."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("PRAGMA journal_mode = OFF")

    def close(self) -> None:
        self._database.close()

    def load(self, first: Iterable[bytes], second: Iterable[bytes]) -> None:
        """Takes each job's outcomes, a line each."""
        try:
            for job, lines in zip(_JOBS, (first, second), strict=True):
                self._store(job, lines)
            has_ids = all(self._one(f"SELECT 1 FROM {job}_lines WHERE id IS NOT NULL") for job in _JOBS)
            key = "quote(id)" if has_ids else "quote(NULL)"
            for job in _JOBS:
                self._database.executescript(
                    f"""CREATE TABLE {job} AS SELECT row, input, {key} AS id,
                            row_number() OVER (PARTITION BY {key} ORDER BY row) AS place,
                            {key} = quote(NULL) OR count(*) OVER (PARTITION BY {key}) > 1 AS by_place
                        FROM {job}_lines ORDER BY row;
                        CREATE INDEX {job}_key ON {job} (id, place);
                        CREATE INDEX {job}_input ON {job} (input)"""
                )
        except sqlite3.OperationalError as error:
            raise UnavailableError(f"cannot pair the rows: {error}; set TMPDIR to a folder with room") from None
        self._require_partners(has_ids)

    @property
    def by_place(self) -> int:
        """The pairs that no id of their own identifies."""
        return int(self._one("SELECT sum(by_place) FROM first")[0])

    def __iter__(self) -> Iterator[tuple[RowOutcome, RowOutcome]]:
        query = f"SELECT one.row, other.row, one.by_place FROM first AS one CROSS JOIN second AS other ON {_SAME_KEY}"
        for row, other_row, by_place in self._database.execute(f"{query} ORDER BY one.rowid"):
            first, second = self._outcome("first", row), self._outcome("second", other_row)
            if first.gold and second.gold and set(first.gold).isdisjoint(second.gold):
                _refuse(f"{name_of(first)} has the gold {_in_each(first.gold[0], second.gold[0])}")
            if by_place and first.input != second.input:
                self._require_same_row(first, second)
            yield first, second

    def _store(self, job: str, lines: Iterable[bytes]) -> None:
        self._database.execute(f"CREATE TABLE {job}_lines (row INTEGER PRIMARY KEY, id, input, line)")
        outcomes = ((RowOutcome(**json.loads(line)), line) for line in lines)
        rows = ((each.row, each.custom_id and each.custom_id.encode(), _digest(each), line) for each, line in outcomes)
        self._database.executemany(f"INSERT INTO {job}_lines VALUES (?, nullif(?, ''), ?, ?)", rows)

    def _require_partners(self, has_ids: bool) -> None:
        sizes = [self._one(f"SELECT count(*) FROM {job}")[0] for job in _JOBS]
        if not has_ids and sizes[0] != sizes[1]:
            _refuse(f"the first has {sizes[0]:,} and the second {sizes[1]:,}")
        faults = []
        for job, other, size in zip(_JOBS, reversed(_JOBS), sizes, strict=True):
            alone = f"NOT EXISTS (SELECT 1 FROM {other} AS other WHERE {_SAME_KEY})"
            count, row = self._one(f"SELECT count(*), min(row) FROM {job} AS one WHERE {alone}")
            if count:
                example = name_of(self._outcome(job, row))
                faults.append(f"the {other} lacks {count:,} of the {job}'s {size:,}, such as {example}")
        if faults:
            _refuse(", and ".join(faults))

    def _require_same_row(self, first: RowOutcome, second: RowOutcome) -> None:
        """Inputs that differ may be two prompts for one row, so it takes more to tell that the rows differ."""
        remedy = 'if they are the same rows, give each an "id" of its own'
        if found := self._one("SELECT row FROM first WHERE input = ?", _digest(second)):
            _refuse(f"the second's row {second.row:,} is the first's row {found[0]:,}", remedy)
        for name, value in first.carried.items():
            if name not in OPTIONS and as_text(other := second.carried.get(name, value)) != as_text(value):
                _refuse(f"in row {first.row:,}, {quote_value(name)} is {_in_each(value, other)}", remedy)

    def _outcome(self, job: str, row: int) -> RowOutcome:
        return RowOutcome(**json.loads(self._one(f"SELECT line FROM {job}_lines WHERE row = ?", row)[0]))

    def _one(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()


def name_of(outcome: RowOutcome) -> str:
    return f"row {outcome.row:,}" + (f" (id {quote_value(outcome.custom_id)})" if outcome.custom_id else "")


def _digest(outcome: RowOutcome) -> bytes:
    return hashlib.sha256(json.dumps(outcome.input, sort_keys=True).encode()).digest()[:16]


def _in_each(first: object, second: object) -> str:
    return f"{quote_value(first)} in the first and {quote_value(second)} in the second"


def _refuse(reason: str, remedy: str = "run both on the same rows") -> NoReturn:
    raise UsageError(f"the jobs have different rows: {reason}; {remedy}")
