"""Results as flat, typed Arrow tables, all with one schema."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ovbatch_core.export import Answered, Export
from ovbatch_core.json_text import dump_json
from ovbatch_core.rows import Fields
from ovbatch_core.rows.flat_results import FIRST_FIELDS, LAST_FIELDS, OPTIONAL_FIELDS, FlatRecords
from ovbatch_core.rows.openai_replies import output_line
from ovbatch_core.writers.column_types import ColumnTypes

_TYPES = {
    **dict.fromkeys(("row", "prompt_tokens", "completion_tokens", "scored_tokens", "best"), pa.int64()),
    **dict.fromkeys(("custom_id", "error_code", "error_message"), pa.string()),
    **dict.fromkeys(("completion", "finish_reason", "reasoning", "logprobs", "response"), pa.string()),
    **dict.fromkeys(("completions", "finish_reasons"), pa.list_(pa.string())),
    **dict.fromkeys(("logprob", "perplexity"), pa.float64()),
    **dict.fromkeys(("is_greedy", "truncated"), pa.bool_()),
    "choice_logprobs": pa.list_(pa.float64()),
    "choice_is_greedy": pa.list_(pa.bool_()),
    "choice_tokens": pa.list_(pa.int64()),
}


class ResultTables:
    """A table's schema comes before its rows, so the results are read once to settle it and once to fill it."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._flat = FlatRecords(export.job)
        self.schema = self._survey()

    def __iter__(self) -> Iterator[pa.Table]:
        for answered in self._export.windows():
            records = self._records(answered)
            columns = [_column([record.get(field.name) for record in records], field.type) for field in self.schema]
            yield pa.table(columns, schema=self.schema)

    def _records(self, answered: Answered) -> list[Fields]:
        records = [self._flat.record(row, result) for row, result in answered]
        if self._export.job.shape == "openai":
            for record, (row, result) in zip(records, answered, strict=True):
                record["response"] = output_line(self._export.job, row, result)["response"]["body"]
        return records

    def _survey(self) -> pa.Schema:
        job = self._export.job
        carried, answered_fields, widths = ColumnTypes(), set[str](), set[int]()
        for answered in self._export.windows():
            carried.observe([self._flat.carried(row) for row, _ in answered])
            for row, result in answered:
                answered_fields.update(self._flat.answer(row, result))
                widths.update(len(vector) // 4 for vector in result.vectors)
        # Only rows that ask for different `dimensions` keep the vectors from having one fixed size.
        width = -1 if len(widths) > 1 else next(iter(widths), job.embedding_width or -1)
        types = {**_TYPES, "embedding": pa.list_(pa.float32(), width)}
        optional = [name for name in OPTIONAL_FIELDS if name in answered_fields]
        response = ["response"] if job.shape == "openai" else []
        names = [*FIRST_FIELDS, *self._flat.answer_fields, *optional, *LAST_FIELDS, *response]
        provenance = {
            "job": job.id,
            "model": job.model,
            "fingerprint": job.fingerprint,
            "precision": job.precision,
        }
        return pa.schema(
            {name: types[name] for name in names} | carried.settled(),
            metadata={f"ovbatch.{name}": value for name, value in provenance.items() if value},
        )


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        values = [value if value is None or isinstance(value, str) else dump_json(value).decode() for value in values]
    elif pa.types.is_fixed_size_list(kind):
        missing = np.zeros(kind.list_size, np.float32)
        numbers = np.array([missing if vector is None else vector for vector in values], np.float32).ravel()
        mask = pa.array([vector is None for vector in values], pa.bool_())
        return pa.FixedSizeListArray.from_arrays(pa.array(numbers), type=kind, mask=mask)
    return pa.array(values, kind)
