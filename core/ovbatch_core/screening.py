"""Which rows of a file can run: every check that needs no model."""

import hashlib
from collections import Counter

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.jobs import JobOptions, Shape
from ovbatch_core.readers import Record
from ovbatch_core.requests import Request
from ovbatch_core.rows import Fields, shapes
from ovbatch_core.rows.values import shown

_SHAPE_NAMES = {"openai": "OpenAI's batch line", "plain": "a plain row"}
_FAULTS_KEPT = 5


class Screening:
    """Judges a file's records in order, and learns from them what the file is."""

    def __init__(self, model: str | None, options: JobOptions) -> None:
        self.model = model
        self.shape: Shape | None = None
        self.kinds: dict[str, None] = {}  # an ordered set
        self.total = 0
        self.failures: Counter[str] = Counter()
        self.first_faults: list[str] = []
        self._model_is_given = model is not None
        self._options = options
        # Digests, not ids: a million ids of any length then take the same few dozen megabytes.
        self._seen_ids: set[bytes] = set()

    def judge(self, record: Record) -> Request | RowError:
        self.total += 1
        try:
            return self._request(record)
        except RowError as error:
            self.failures[error.code.value] += 1
            if len(self.first_faults) < _FAULTS_KEPT:
                self.first_faults.append(f"line {record.line}: {error.message}")
            return error

    def _request(self, record: Record) -> Request:
        fields = record.fields
        shape = shapes.shape_of(fields)
        self.shape = self.shape or shape
        if kind := shapes.kind_of(self.shape, fields):
            self.kinds[kind] = None
        if record.error:
            raise record.error
        if shape and self.shape and shape != self.shape:
            message = f"this is {_SHAPE_NAMES[shape]}, but the file began with {_SHAPE_NAMES[self.shape]}"
            raise RowError(ErrorCode.INVALID_ROW, f"{message}; put each shape in a file of its own")
        if shape == "openai":
            self._check_id(fields)
        if not self._model_is_given:
            self._check_model(fields)
        return shapes.parse_request(self.shape, fields, self._options)

    def _check_id(self, fields: Fields) -> None:
        custom_id = shapes.custom_id_of(fields)
        if custom_id is None:
            return
        digest = hashlib.blake2b(custom_id.encode(), digest_size=12).digest()
        if digest in self._seen_ids:
            message = f'"custom_id" {shown(custom_id)} stands on an earlier line too; make each one unique'
            raise RowError(ErrorCode.DUPLICATE_CUSTOM_ID, message)
        self._seen_ids.add(digest)

    def _check_model(self, fields: Fields) -> None:
        model = shapes.model_of(self.shape, fields)
        if model and not model.isprintable():
            raise RowError(ErrorCode.INVALID_VALUE, f'"model" is {shown(model)}, which is no model\'s name')
        self.model = self.model or model
        if model and model != self.model:
            message = f'"model" is {shown(model)}, but a job has one model and this one\'s is {shown(self.model)}'
            raise RowError(ErrorCode.MODEL_MISMATCH, f"{message}; split the file or pass --model")
