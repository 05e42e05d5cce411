"""The changes that a sync has planned, kept in a temporary folder while their answers are computed."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ovbatch.sync.plan import Change
from ovbatch_core.domain.rows import Record
from ovbatch_core.json_codec import dump_json
from ovbatch_core.writers.column_types import ColumnType, to_columns

_WINDOW_ROWS = 1024
_WINDOW_CHARACTERS = 4 * 2**20


class Window(NamedTuple):
    changes: list[Change]
    typed: pa.Table | None  # the columns whose types the source stated, with a row for each change


class Changes:
    def __init__(self, folder: Path, job_name: str) -> None:
        self.requests_file = folder / job_name
        self.requests = 0  # to compute
        self.actions = Counter[str]()
        self.written = 0  # the changes that go into the table
        self._windows_file = folder / "changes"
        self._inferred = defaultdict[str, ColumnType](ColumnType)
        self._stated: dict[str, pa.DataType] = {}
        self._filled: set[str] = set()

    def collect(self, records: Iterable[Record], plan: Callable[[Record], Change]) -> None:
        with self._windows_file.open("wb") as windows, self.requests_file.open("wb") as requests:
            for planned in _in_windows(records, plan):
                self._observe(planned)
                kept = [each for each in planned if each[1].custom_id and each[1].action != "unchanged"]
                changes = [change for _, change in kept]
                lines = [dump_json(part.request) + b"\n" for one in changes for part in one.parts if not part.is_known]
                requests.writelines(lines)
                self.requests += len(lines)
                self.written += len(changes)
                if changes:
                    pickle.dump(Window(changes, _typed([record.typed for record, _ in kept if record.typed])), windows)

    def carried_types(self) -> dict[str, pa.DataType | None]:
        """From all of the source's rows, so that they do not depend on which have changed. None for only nulls."""
        inferred = {name: kind.arrow_type() if name in self._filled else None for name, kind in self._inferred.items()}
        return {name: self._stated.get(name, kind) for name, kind in inferred.items()}

    def __iter__(self) -> Iterator[Window]:
        with self._windows_file.open("rb") as windows:
            while windows.peek(1):
                yield pickle.load(windows)

    def _observe(self, planned: list[tuple[Record, Change]]) -> None:
        self.actions.update(change.action for _, change in planned)
        if typed := planned[0][0].typed:
            self._stated |= {field.name: field.type for field in typed[0].schema if field.type != pa.null()}
        for name, values in to_columns(change.carried for _, change in planned if change.custom_id).items():
            self._inferred[name].observe(values)
            if values.count(None) < len(values):
                self._filled.add(name)


def _in_windows(records: Iterable[Record], plan: Callable[[Record], Change]) -> Iterator[list[tuple[Record, Change]]]:
    window, size = list[tuple[Record, Change]](), 0
    for record in records:
        window.append((record, plan(record)))
        size += len(dump_json(record.fields))
        if len(window) == _WINDOW_ROWS or size >= _WINDOW_CHARACTERS:
            yield window
            window, size = [], 0
    if window:
        yield window


def _typed(places: list[tuple[Any, int]]) -> pa.Table | None:
    runs = [list(run) for _, run in groupby(places, key=lambda place: id(place[0]))]
    return pa.Table.from_batches([run[0][0].take([index for _, index in run]) for run in runs]) if runs else None
