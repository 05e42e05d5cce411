"""A table that `ovbatch sync` keeps equal to its source: the hashes that it holds, and one change of it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import pyarrow as pa

from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.writers.sql.dialects.base import Target, quoted
from ovbatch_core.writers.sql.merge import REQUEST_HASH, ROW_HASH, STAGED, Load
from ovbatch_core.writers.sql.upsert import check_table
from ovbatch_core.writers.sql.vectors import MODEL_COLUMN

StoredHashes = tuple[str, str | None, str | None]  # a row's id, the hash of its request, and that of its source row

_GONE = "ovbatch_gone"
_USAGE = ("truncated", "prompt_tokens", "completion_tokens")


class Mirror:
    def __init__(self, target: Target, name: str, *, in_chunks: bool) -> None:
        check_table(target, name)
        self._target, self._name, self._in_chunks = target, name, in_chunks
        self.columns = target.columns_of(name)
        if self.columns and in_chunks != ({"chunk", "chunk_start"} <= self.columns.keys()) and self._is_of_results():
            has, remedy = ("a row for each text", "leave out") if in_chunks else ("a row for each chunk", "pass")
            raise UsageError(f"the table {name} has {has}; {remedy} --chunk, or name another table")

    def hashes(self) -> Iterator[StoredHashes]:
        """The transaction ends with them, so that none stays open while the rows are computed."""
        if self.columns:
            hashes = ", ".join(name if name in self.columns else "NULL" for name in (REQUEST_HASH, ROW_HASH))
            source = f"{self._target.table(self._name)} WHERE custom_id IS NOT NULL"
            yield from self._target.stream(f"SELECT CAST(custom_id AS text), {hashes} FROM {source}")
        self._target.commit()

    def apply(
        self,
        schema: pa.Schema,
        rows: Iterable[pa.Table],
        answers: Sequence[str],
        gone: Iterable[str],
        *,
        mix_models: bool,
    ) -> None:
        """A row with a request's hash and no token counts takes its `answers` from the table."""
        target, ids = self._target, iter(gone)
        id_type = self.columns["custom_id"].type if self.columns else "text"
        target.execute(f"CREATE TEMPORARY TABLE {_GONE} (custom_id {id_type})")
        batches = iter(lambda: list(islice(ids, 10_000)), [])
        target.copy(_GONE, [id_type], (pa.table({"custom_id": batch}) for batch in batches))
        _MirrorLoad(target, self._name, schema, answers, in_chunks=self._in_chunks).run(rows, mix_models=mix_models)
        target.commit()

    def _is_of_results(self) -> bool:
        return "error_code" in self.columns


class _MirrorLoad(Load):
    def __init__(
        self, target: Target, name: str, schema: pa.Schema, answers: Sequence[str], *, in_chunks: bool
    ) -> None:
        super().__init__(target, name, schema, in_chunks=in_chunks)
        self._copied = [*answers, *_USAGE, *([MODEL_COLUMN] if MODEL_COLUMN in schema.names else [])]

    def _unstage_duplicates(self) -> int:
        return 0

    def _count_changes(self) -> Counter[str]:
        return Counter()

    def _before_merge(self) -> None:
        self._copy_known_answers()
        # After the copy, so that a renamed document is not computed again.
        self._target.execute(f"DELETE FROM {self._table} WHERE custom_id IN (SELECT custom_id FROM {_GONE})")
        # A failed row keeps its earlier answer, says why, and is tried again by the next sync.
        self._target.execute(
            f"UPDATE {self._table} AS earlier SET error_code = staged.error_code, "
            f"error_message = staged.error_message, {ROW_HASH} = NULL FROM {STAGED} AS staged "
            "WHERE earlier.custom_id = staged.custom_id AND staged.error_code IS NOT NULL"
        )

    def _copy_known_answers(self) -> None:
        lacks_answer = f"staged.{REQUEST_HASH} IS NOT NULL AND staged.prompt_tokens IS NULL"
        if not self._target.query(any_lacking := f"SELECT 1 FROM {STAGED} AS staged WHERE {lacks_answer} LIMIT 1"):
            return
        values = ", ".join(f"{name} = earlier.{name}" for name in map(quoted, self._copied))
        self._target.execute(
            f"UPDATE {STAGED} AS staged SET {values} FROM {self._table} AS earlier "
            f"WHERE earlier.{REQUEST_HASH} = staged.{REQUEST_HASH} AND {lacks_answer}"
        )
        if self._target.query(any_lacking):
            raise OvbatchError(f"the table {self._name} was changed during the sync, which is undone; run it again")

    def _new_values(self) -> dict[str, str]:
        """A value that has become null in the source does so in the table."""
        return {quoted(name): f"staged.{quoted(name)}" for name in self._schema.names if name not in self._key}
