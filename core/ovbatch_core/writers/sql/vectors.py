"""Keeps a table's vectors comparable: each row records the model that made its vector, and a mixture is refused."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ovbatch_core.errors import UsageError
from ovbatch_core.writers.sql.dialects.base import Target

log = logging.getLogger(__name__)

MODEL_COLUMN = "ovbatch_model"  # "FINGERPRINT/WIDTH NAME"

_SIZED_TYPE = re.compile(r"(?P<base>.*\b(?:vector|halfvec))\((?P<width>\d+)\)")  # pgvector's
_SAMPLE_ROWS = 1000
_SAME_MODEL_COSINE = 0.95  # it leaves room for another precision, or a small edit
_MIN_EVIDENCE_ROWS = 3  # fewer may be edits that happen to keep the token count


def with_model_column(rows: pa.Table, provenance: Mapping[str, str]) -> pa.Table:
    fingerprint, name = provenance.get("ovbatch.fingerprint"), provenance.get("ovbatch.model")
    widths = pc.list_value_length(rows["embedding"]).cast(pa.string())
    return rows.append_column(MODEL_COLUMN, pc.binary_join_element_wise(f"{fingerprint}/", widths, f" {name}", ""))


def of_any_width(column_type: str) -> str:
    return sized["base"] if (sized := _SIZED_TYPE.fullmatch(column_type)) else column_type


class VectorColumn:
    """A table's `embedding`, before the staged rows are merged into it."""

    def __init__(self, target: Target, name: str, staged: str, same_key: str) -> None:
        self._target, self._name, self._table = target, name, target.table(name)
        self._vectors = f"FROM {self._table} AS earlier WHERE earlier.embedding IS NOT NULL"
        self._stays = (
            f"NOT EXISTS (SELECT 1 FROM {staged} AS staged "
            "WHERE staged.custom_id = earlier.custom_id AND staged.embedding IS NOT NULL)"
        )
        self._pairs = f"FROM {staged} AS staged JOIN {self._table} AS earlier ON {same_key}"
        records = target.query(f"SELECT DISTINCT {MODEL_COLUMN} FROM {staged} WHERE embedding IS NOT NULL")
        self._model_keys = {_model_key(record) for (record,) in records}
        self._widths = {int(key.rpartition("/")[2]) for key in self._model_keys}

    def prepare(self, column_type: str, *, mix_models: bool) -> None:
        if not self._model_keys:
            return
        staying = self._count_by_model(self._stays)
        if staying and not mix_models:
            self._refuse_mixed_models(staying)
        if (sized := _SIZED_TYPE.fullmatch(column_type)) and not staying:
            self._resize(sized["base"], int(sized["width"]))

    def _refuse_mixed_models(self, staying: dict[str | None, int]) -> None:
        for record, count in staying.items():
            if record and _model_key(record) not in self._model_keys:
                raise self._mixed_models_error(count, f"of {_described(record)}")
        if unrecorded := staying.get(None):
            if evidence := self._evidence_of_other_model():
                raise self._mixed_models_error(unrecorded, evidence)
            log.warning(
                "%s vectors in the table have no record of their model, and are taken to be this job's model's. "
                "A load that replaces them gives them one.",
                f"{unrecorded:,}",
            )

    def _evidence_of_other_model(self) -> str | None:
        """What shows that the vectors with no record, such as version 1.0 loaded, are another model's."""
        query, unrecorded = self._target.query, f"earlier.{MODEL_COLUMN} IS NULL"
        sample = query(f"SELECT embedding {self._vectors} AND {unrecorded} AND {self._stays} LIMIT {_SAMPLE_ROWS}")
        if widths := {len(self._decoded(cell)) for (cell,) in sample} - self._widths:
            return f"of {min(widths):,} dimensions"
        for record in self._count_by_model(f"NOT {unrecorded}"):
            if record and _model_key(record) not in self._model_keys:
                return f"that stood beside those of {_described(record)}"
        # The table has no texts. One that has as many tokens as before is most likely the same, and so is its vector.
        pairs = query(
            "SELECT earlier.embedding, staged.embedding, earlier.prompt_tokens <> staged.prompt_tokens "
            f"{self._pairs} WHERE {unrecorded} AND earlier.embedding IS NOT NULL AND staged.embedding IS NOT NULL "
            f"LIMIT {_SAMPLE_ROWS}"
        )
        may_be_same = (is_edited or _are_alike(self._decoded(old), self._decoded(new)) for old, new, is_edited in pairs)
        if len(pairs) >= _MIN_EVIDENCE_ROWS and not any(may_be_same):
            return "of a model that gave the job's rows other vectors"
        return None

    def _resize(self, base_type: str, old_width: int) -> None:
        """Only for a load that replaces vectors: an empty column has the width that the user asked for."""
        width, *others = self._widths
        if width != old_width and not others and self._target.query(f"SELECT 1 {self._vectors} LIMIT 1"):
            self._target.execute(f"ALTER TABLE {self._table} ALTER embedding TYPE {base_type}({width}) USING NULL")
            log.warning("The column embedding goes from %d to %d dimensions.", old_width, width)

    def _count_by_model(self, condition: str) -> dict[str | None, int]:
        rows = self._target.query(f"SELECT {MODEL_COLUMN}, COUNT(*) {self._vectors} AND {condition} GROUP BY 1")
        return {row[0]: row[1] for row in rows}

    def _decoded(self, cell: Any) -> NDArray[np.float32]:
        try:
            if isinstance(cell, bytes):
                return np.frombuffer(cell, "<f4")
            return np.fromiter(json.loads(cell) if isinstance(cell, str) else cell, np.float32)
        except (ValueError, TypeError):
            raise self._mixed_models_error(1, "that is no vector") from None

    def _mixed_models_error(self, count: int, which: str) -> UsageError:
        return UsageError(
            f"the table {self._name} would keep {count:,} embedding{'s' * (count > 1)} {which}, which this job's "
            "cannot be compared with, so nothing is loaded; load a job in which all of those rows succeeded, name "
            "another table, or pass --mix-models"
        )


def _model_key(record: str) -> str:
    """The fingerprint and width, without the name: the same model files make the same vectors under any name."""
    return record.partition(" ")[0]


def _described(record: str) -> str:
    key, _, name = record.partition(" ")
    fingerprint, _, width = key.rpartition("/")
    return f"{name} (fingerprint {fingerprint[:12]}, {width} dimensions)"


def _are_alike(first: NDArray[np.float32], second: NDArray[np.float32]) -> bool:
    lengths = np.linalg.norm(first) * np.linalg.norm(second)
    return first.shape == second.shape and bool(first @ second >= _SAME_MODEL_COSINE * lengths)
