"""Which rows of a file can run: every check that needs no model."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from ovbatch_core.domain.jobs import JobOptions, Shape
from ovbatch_core.domain.requests import Cost, Request
from ovbatch_core.domain.rows import GOLD, GROUP, Fault, Fields, Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.jobs.disk_map import DiskMap
from ovbatch_core.jobs.grading_check import GradingCheck
from ovbatch_core.json_schemas import Grammar, grammar_of
from ovbatch_core.protocol import sampling, shapes
from ovbatch_core.protocol.fields import quote_value, with_column_names
from ovbatch_core.protocol.kinds import KINDS
from ovbatch_core.protocol.messages import SHAREGPT
from ovbatch_core.protocol.tools import TOOLS

_SHAPE_NAMES = {"openai": "OpenAI's batch line", "plain": "a plain row"}
_FAULTS_KEPT = 100
# The faults for which OpenAI refuses a whole file. One inside a request fails only its row.
MALFORMED = frozenset(
    {
        ErrorCode.INVALID_JSON,
        ErrorCode.INVALID_ROW,
        ErrorCode.UNKNOWN_URL,
        ErrorCode.DUPLICATE_CUSTOM_ID,
        ErrorCode.MODEL_MISMATCH,
    }
)
_FAULTS_SHOWN = 5
_SCHEMA_WARNINGS_SHOWN = 40
_COSTS_KEPT = 20_000
_READ_FIELDS = {*KINDS, *sampling.OPTIONS, *sampling.REFUSED, SHAREGPT, GOLD, GROUP, "model"}


class RefusedInputError(UsageError):
    """A file that is refused as a whole for the faults of its rows."""

    def __init__(self, message: str, faults: Sequence[Fault]) -> None:
        super().__init__(message)
        self.faults = faults


class RowValidator:
    """Validates a file's records in order, and learns from them its shape, its kinds of row and its model."""

    def __init__(self, model: str | None, options: JobOptions) -> None:
        self.model = model
        self.shape: Shape | None = None
        self.kinds: dict[str, None] = {}  # an ordered set
        self.total = 0
        self.failures: Counter[str] = Counter()
        self.faults: list[Fault] = []  # the first ones, and the first of each code
        self._grading = GradingCheck(options)
        self._schema_warnings: dict[str, str] = {}  # each with the place of the first row that draws it
        self._model_is_given = model is not None
        self._options = options
        self._asks_for_json = self._has_chats = False
        self._seen_ids = DiskMap()
        self._lone_text = lru_cache(maxsize=64)(self._find_lone_text)
        self._costs: dict[tuple[str, int], tuple[float, ...]] = {}  # by the name and the length of a lone text

    def cost_of(self, record: Record) -> Cost | RowError:
        """Validates it too. Rows whose request is only a text of one length are alike, so only the first is parsed."""
        name = self._lone_text(tuple(record.fields))
        text = record.fields[name] if name and not record.error else None
        key = (name, len(text)) if isinstance(text, str) else None
        if key and (known := self._costs.get(key)):
            self.total += 1
            return tuple.__new__(Cost, (text, *known))
        if isinstance(verdict := self.validate(record), RowError):
            return verdict
        cost = verdict.cost(self._options)
        if key and len(self._costs) < _COSTS_KEPT:
            self._costs[key] = cost[1:]
        return cost

    def request_of(self, record: Record) -> Request:
        """For a record that has passed."""
        return shapes.parse_request(self.shape, record.fields, self._options)

    def validate(self, record: Record) -> Request | RowError:
        self.total += 1
        try:
            return self._request(record)
        except RowError as error:
            # A new error has no traceback, which would keep the whole row alive.
            refusal = with_column_names(error, record.renamed)
            self.count_failure(record, refusal)
            return refusal

    def count_failure(self, record: Record, error: RowError) -> None:
        self.failures[error.code.value] += 1
        if len(self.faults) < _FAULTS_KEPT or self.failures[error.code.value] == 1:
            self.faults.append(Fault(record.line, error.code.value, error.message, record.origin))

    def final_shape(self, input_name: str, fatal: Collection[ErrorCode]) -> Shape:
        """The file's shape, unless it is refused: for having no row, or one with a `fatal` fault."""
        if not self.total:
            raise UsageError(f"{input_name} has no rows")
        if self.shape is None:
            raise RefusedInputError(f"{input_name} has no row that can be read; {self.faults[0]}", self.faults)
        if any(code.value in self.failures for code in fatal):
            raise RefusedInputError(f"{input_name} is refused, as {self._report()}", self.faults)
        self._grading.require_effect()
        if self._options.flatten and not self._asks_for_json and self.failures.total() < self.total:
            raise UsageError("--flatten needs JSON answers; pass --json-schema, or give the rows a response_format")
        if self._options.defaults.get("tools") and not self._has_chats and self.failures.total() < self.total:
            raise UsageError('only a chat can call "tools", and no row is one; give "messages", or pass --kind chat')
        return self.shape

    def is_acceptable(self) -> bool:
        """Whether the rows so far would make a job."""
        with suppress(UsageError):
            return bool(self.final_shape("", ()) and self.model)
        return False

    def warnings(self, shown_faults: int = _FAULTS_SHOWN) -> Iterator[str]:
        """About the rows that cannot run, and then those that can, but perhaps not as their author meant."""
        if self.failures:
            yield self._report(shown_faults)
        for warning, place in self._schema_warnings.items():
            yield f"{place}, and any row with a schema like it: {warning}"
        yield from self._grading.warnings()

    def _report(self, shown_faults: int = _FAULTS_SHOWN) -> str:
        refused, first = self.failures.total(), self.faults[:shown_faults]
        more = [f"and {refused - len(first):,} more"] if refused > len(first) else []
        return "\n  ".join([f"{refused:,} of {self.total:,} rows cannot run:", *map(str, first), *more])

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
        request = self.request_of(record)
        if schema := request.json_schema:
            self._asks_for_json = True
            self._note_warnings(grammar_of(schema), record)
        self._has_chats |= request.takes_tools
        for tool in request.tools:
            self.kinds[TOOLS] = None
            if tool.is_enforced:
                self._note_warnings(grammar_of(tool.parameters, tool.name), record)
        self._grading.add(self.shape, record)
        return request

    def _note_warnings(self, grammar: Grammar, record: Record) -> None:
        for warning in grammar.warnings:
            if len(self._schema_warnings) < _SCHEMA_WARNINGS_SHOWN:
                self._schema_warnings.setdefault(warning, record.place)

    def _find_lone_text(self, names: tuple[str, ...]) -> str:
        """The field that is all that validation reads of such a row, if there is one."""
        read = _READ_FIELDS.intersection(names) - ({"model"} if self._model_is_given else set())
        if "body" in names and "url" in names:
            return ""
        return read.pop() if read in ({"text"}, {"prompt"}) else ""

    def _check_id(self, fields: Fields) -> None:
        custom_id = shapes.custom_id_of(fields)
        if custom_id is not None and not self._seen_ids.add(custom_id.encode()):
            message = f'"custom_id" {quote_value(custom_id)} stands on an earlier line too; make each one unique'
            raise RowError(ErrorCode.DUPLICATE_CUSTOM_ID, message)

    def _check_model(self, fields: Fields) -> None:
        model = shapes.model_of(self.shape, fields)
        if model and not model.isprintable():
            raise RowError(ErrorCode.INVALID_VALUE, f'"model" is {quote_value(model)}, which is no model\'s name')
        self.model = self.model or model
        if model and model != self.model:
            message = (
                f'"model" is {quote_value(model)}, but a job has one model and this one\'s is {quote_value(self.model)}'
            )
            raise RowError(ErrorCode.MODEL_MISMATCH, f"{message}; split the file or pass --model")
