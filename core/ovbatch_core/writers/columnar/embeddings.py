"""The results of a completed job of texts to embed, with the vectors staying in Arrow from file to file."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from ovbatch_core.jobs.export import Export
from ovbatch_core.protocol.flat_results import LAST_FIELDS, FlatRecords
from ovbatch_core.writers.arrow import ResultTables, Survey
from ovbatch_core.writers.columnar.inputs import InputColumns, input_windows, survey_input


def is_of_embeddings(export: Export) -> bool:
    job = export.job
    if export.widths is None or len(export.widths) != 1 or (job.shape, job.kinds) != ("plain", ("text",)):
        return False
    return list(FlatRecords(job).answer_types) in (["embedding"], ["chunks"]) and not job.options.flatten


def tables_of(export: Export) -> ResultTables:
    return EmbeddingTables(export) if is_of_embeddings(export) else ResultTables(export)


class EmbeddingTables(ResultTables):
    """It gives the same tables as its parent."""

    def __iter__(self) -> Iterator[pa.Table]:
        """The next window is read while the caller writes this one, which Arrow does without the GIL."""
        windows = self._export.job.windows
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self._window, 0)
            for window in range(1, windows + 1):
                table = coming.result()
                if window < windows:
                    coming = reader.submit(self._window, window)
                yield table

    def _survey(self) -> Survey:
        survey = survey_input(input_windows(self._export, self._flat))
        survey.widths, survey.has_gaps = self._export.widths or set(), bool(self._export.job.counts.failed)
        return survey

    def _window(self, window: int) -> pa.Table:
        answer = self.schema.field(2)
        results = self._export.result_columns(window, ["vectors", *LAST_FIELDS] + ["spans"] * (answer.name == "chunks"))
        inputs = InputColumns(self._flat, self._export.inputs(window))
        columns = {name: pa.nulls(len(results), self.schema.field(name).type) for name in self.schema.names[8:]}
        columns |= inputs.carried() | {"custom_id": inputs.custom_ids(), answer.name: self._answers(results, answer)}
        return self._table(window, columns | {name: results[name] for name in ("row", *LAST_FIELDS)})

    def _answers(self, results: pa.Table, answer: pa.Field) -> pa.Array:
        (width,), vectors = self._export.widths or set(), results["vectors"].combine_chunks()
        numbers, failed = numbers_of(vectors), results["error_code"].is_valid().combine_chunks()
        offsets = vectors.offsets.to_numpy()
        if answer.name == "chunks":
            spans = results["spans"].combine_chunks().flatten().flatten().to_numpy()
            parts = [spans[::2], spans[1::2], pa.FixedSizeListArray.from_arrays(numbers, width)]
            chunks = pa.StructArray.from_arrays(parts, fields=list(answer.type.value_type))
            return pa.ListArray.from_arrays(offsets, chunks, answer.type, mask=failed)
        if pa.types.is_fixed_size_list(answer.type):
            return pa.FixedSizeListArray.from_arrays(numbers, type=answer.type)
        return pa.ListArray.from_arrays(offsets * width, numbers, answer.type, mask=failed)


def numbers_of(vectors: pa.ListArray) -> pa.Array:
    """Those of all the stored vectors, one after another, with no copy."""
    each = vectors.flatten()
    return pa.array(np.frombuffer(each.buffers()[2] or b"", "<f4", each.total_values_length // 4))
