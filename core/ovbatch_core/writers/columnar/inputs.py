"""The ids and the carried columns of a window, read from its stored JSON a column at a time."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ovbatch_core.domain.rows import Fields, Row
from ovbatch_core.jobs.export import Export
from ovbatch_core.json_codec import DECODER, may_hold_long_integer
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.flat_results import FlatRecords
from ovbatch_core.protocol.kinds import KINDS, PLAIN_INPUTS
from ovbatch_core.writers.arrow import Survey


class InputColumns:
    def __init__(self, flat: FlatRecords, stored: pa.Table) -> None:
        self._flat = flat
        self.rows = _parsed(stored["fields"])

    def custom_ids(self) -> list[str | None]:
        for name in ("custom_id", "id"):
            values = [fields.get(name) for fields in self.rows]
            types = set(map(type, values))
            if types in ({str}, {int}):
                return values if types == {str} else list(map(str, values))
            if types != {type(None)}:
                break
        return list(map(shapes.custom_id_of, self.rows))

    def carried(self) -> dict[str, list[Any]]:
        """In the order in which the rows first have them, with None where a row lacks one."""
        if (sources := self._common_sources()) is not None:
            return {name: [fields.get(source) for fields in self.rows] for name, source in sources.items()}
        each = [self._flat.carried(Row(0, 0, fields)) for fields in self.rows]
        names = dict.fromkeys(name for carried in each for name in carried)
        return {name: [carried.get(name) for carried in each] for name in names}

    def _common_sources(self) -> dict[str, str] | None:
        """The field behind each carried column, where that is the same in all rows whatever their values."""
        layouts = dict.fromkeys(map(tuple, self.rows))
        names = dict.fromkeys(name for layout in layouts for name in layout)
        if names.keys() >= {"id", "custom_id"} and any(fields.get("custom_id") is None for fields in self.rows):
            return None
        sources = self._sources(names)
        for layout in layouts:
            own = {name: source for name, source in sources.items() if source in layout}
            if not _tells_kind(set(layout)) or self._sources(layout) != own:
                return None
        return sources

    def _sources(self, names: Collection[str]) -> dict[str, str]:
        return self._flat.carried(Row(0, 0, {name: name for name in names}))


def input_windows(export: Export, flat: FlatRecords) -> Iterator[InputColumns]:
    """Every row, finished or not."""
    return (InputColumns(flat, export.inputs(window)) for window in range(export.job.windows))


def survey_input(windows: Iterable[InputColumns]) -> Survey:
    survey = Survey()
    for inputs in windows:
        survey.input_names.update(inputs.rows[0])
        for name, values in inputs.carried().items():
            survey.carried[name].observe(values)
    return survey


def _tells_kind(names: set[str]) -> bool:
    """Else a row's kind, and so which of its fields are its input, depends on which of them are null."""
    return names.isdisjoint(KINDS) or sum(inputs <= names for inputs in PLAIN_INPUTS.values()) == 1


def _parsed(objects: pa.ChunkedArray) -> list[Fields]:
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(objects)], objects.combine_chunks()), b",")
    text = b"[%b]" % joined[0].as_py()
    rows: list[Fields] = DECODER.decode(text.decode()) if may_hold_long_integer(text) else orjson.loads(text)
    return rows
