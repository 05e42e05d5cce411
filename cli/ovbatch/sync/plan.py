"""Compares a source's rows with the hashes in a table, and decides what each row needs."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ovbatch_core.domain.jobs import JobOptions, Shape
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.rows import Fields, Record
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.jobs.disk_map import DiskMap
from ovbatch_core.jobs.validation import RowValidator
from ovbatch_core.json_codec import dump_json
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.protocol.kinds import KINDS
from ovbatch_core.writers.sql.merge import OWN_COLUMNS
from ovbatch_core.writers.sql.mirror import StoredHashes

Span = tuple[int, int]
Action = Literal["unchanged", "new", "changed", "updated", "failed"]

_OF_CHUNKS = {"chunk", "overlap", "stable_chunks"}
# These can refuse a row or word its error, and never change an answer.
_OF_MESSAGES = {"text_kind", "text_column"}


class RowPart(NamedTuple):
    """One row of the table: a source's row, or one of its chunks."""

    request_hash: str
    request: Fields
    is_known: bool  # the table holds its answer, in this row or in another
    span: Span | None = None


@dataclass(frozen=True)
class Change:
    action: Action
    place: str
    custom_id: str | None  # None where it is not known for sure, or is an earlier row's
    carried: Fields
    row_hash: str | None = None
    parts: Sequence[RowPart] = ()
    error: RowError | None = None


class TableState:
    """The hashes that a table holds, indexed on disk."""

    def __init__(self, rows: Iterable[StoredHashes]) -> None:
        self.ids = 0
        self._row_hashes, self._request_hashes = DiskMap(), DiskMap()
        self._has_mixed_rows = DiskMap()
        for custom_id, request_hash, row_hash in rows:
            key, value = custom_id.encode(), (row_hash or "").encode()
            if self._row_hashes.add(key, value):
                self.ids += 1
            elif self._row_hashes.get(key) != value:
                self._has_mixed_rows.add(key)
            if request_hash:
                self._request_hashes.add(request_hash.encode())

    def __iter__(self) -> Iterator[str]:
        return (key.decode() for key in self._row_hashes)

    def row_hash(self, custom_id: str) -> str | None:
        """None if it lacks the id. Empty if no sync has answered the row, or if its chunks disagree."""
        found = self._row_hashes.get(key := custom_id.encode())
        if found is None:
            return None
        return found.decode() if self._has_mixed_rows.get(key) is None else ""

    def answers(self, request_hash: str) -> bool:
        return self._request_hashes.get(request_hash.encode()) is not None


class SyncPlanner:
    """Takes a source's records in order."""

    def __init__(
        self,
        table: TableState,
        validator: RowValidator,
        options: JobOptions,
        *,
        model_version: str,
        cut: Callable[[str], Sequence[Span]] | None = None,
        kept_columns: Collection[str] = (),
    ) -> None:
        self.first_unidentified: str | None = None  # the place of a row that may be any of the table's
        self.identified = 0
        self.columns: set[str] = set()  # all that the source carries
        self._table, self._validator, self._cut = table, validator, cut
        self._dropped = {*kept_columns, *OWN_COLUMNS}
        # Only what the user chose, so that an option added later changes no hash.
        chosen = options.model_dump(exclude_defaults=True, exclude=_OF_CHUNKS | _OF_MESSAGES, mode="json")
        chosen["defaults"] = dict(sorted(chosen.get("defaults", {}).items()))
        self._settings = _hash(model_version, sorted(chosen.items()))
        self._chunking = (options.chunk, options.overlap)
        self._seen, self._found = DiskMap(), 0

    @property
    def missing(self) -> int:
        return self._table.ids - self._found

    def missing_ids(self) -> Iterator[str]:
        return (custom_id for custom_id in self._table if self._seen.get(custom_id.encode()) is None)

    def plan(self, record: Record) -> Change:
        verdict, shape = self._validator.validate(record), self._validator.shape
        others = shapes.other_columns(shape, record.fields)
        carried = {name: value for name, value in others.items() if name not in self._dropped}
        self.columns.update(others)
        custom_id = None
        try:
            custom_id = self._claim_id(record)
            earlier = self._table.row_hash(custom_id)
            self._found += earlier is not None
            if isinstance(verdict, RowError):
                raise verdict
            request = _request_fields(shape, record.fields, others)
            request_hash = self._request_hash(request, verdict, custom_id)
            row_hash = _hash(request_hash, self._chunking, _filled(carried))
            if row_hash == earlier:
                return Change("unchanged", record.place, custom_id, carried)
            parts = self._chunks(request["text"]) if self._cut else [self._part(request_hash, request)]
        except RowError as error:
            if not isinstance(verdict, RowError):
                self._validator.count_failure(record, verdict := RowError(error.code, error.message))
            return Change("failed", record.place, custom_id, carried, error=verdict)
        action: Action = "new" if earlier is None else "updated" if all(part.is_known for part in parts) else "changed"
        return Change(action, record.place, custom_id, carried, row_hash, parts)

    def _claim_id(self, record: Record) -> str:
        custom_id = shapes.custom_id_of(record.fields)
        if not custom_id or _may_have_another_id(record, custom_id):
            self.first_unidentified = self.first_unidentified or record.place
            raise RowError(ErrorCode.INVALID_ROW, "the row has no id, by which a sync would find it in the table")
        self.identified += 1
        if not self._seen.add(custom_id.encode()):
            message = f"the id {quote_value(custom_id)} stands on an earlier row too; make each one unique"
            raise RowError(ErrorCode.DUPLICATE_CUSTOM_ID, message)
        return custom_id

    def _request_hash(self, fields: Fields, request: Request, custom_id: str) -> str:
        """A row that samples with no seed keeps its own answer, and takes no other row's."""
        return _hash(self._settings, _filled(fields), *([] if request.cache_key() else [custom_id]))

    def _chunks(self, text: str) -> list[RowPart]:
        assert self._cut
        requests = [(span, {"text": text[slice(*span)]}) for span in self._cut(text)]
        return [self._part(_hash(self._settings, _filled(fields)), fields, span) for span, fields in requests]

    def _part(self, request_hash: str, request: Fields, span: Span | None = None) -> RowPart:
        return RowPart(request_hash, request, self._table.answers(request_hash), span)


def _may_have_another_id(record: Record, custom_id: str) -> bool:
    """A row's cells may have shifted, --id-column may not have been applied, or the id may hold the bad bytes."""
    code = record.error and record.error.code
    is_garbled = code is ErrorCode.INVALID_TEXT and "\\ud" in custom_id
    return is_garbled or code in (ErrorCode.INVALID_JSON, ErrorCode.INVALID_ROW)


def _request_fields(shape: Shape | None, fields: Fields, others: Fields) -> Fields:
    """All of a row that a job needs. The job gets nothing else, so nothing else can change the answer."""
    if shape == "openai":
        return {name: value for name, value in fields.items() if name not in others}
    kind = KINDS[shapes.kind_of(shape, fields) or ""]
    is_read = (name for name in fields if name in kind.options or name not in others)
    return {name: fields[name] for name in is_read if name not in ("id", "custom_id")}


def _filled(fields: Fields) -> list[tuple[str, object]]:
    """The order of columns means nothing, and neither does a null in place of a missing one."""
    return [(name, fields[name]) for name in sorted(fields) if fields[name] is not None]


def _hash(*values: object) -> str:
    return hashlib.blake2b(dump_json(values), digest_size=16).hexdigest()
