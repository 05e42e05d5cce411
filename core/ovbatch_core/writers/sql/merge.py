"""One load: rows are staged beside the user's table, checked against it, and merged into it in one transaction."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from ovbatch_core.errors import UsageError
from ovbatch_core.protocol.flat_results import LAST_FIELDS
from ovbatch_core.writers.sql.dialects.base import Column, Target, quoted
from ovbatch_core.writers.sql.vectors import MODEL_COLUMN, VectorColumn, of_any_width

STAGED = "ovbatch_staged"
# By which a sync knows what a row of the table was made from.
REQUEST_HASH, ROW_HASH = "ovbatch_request", "ovbatch_row"
OWN_COLUMNS = (MODEL_COLUMN, REQUEST_HASH, ROW_HASH)
_BOOKKEEPING = {"row", *LAST_FIELDS}  # the columns that every load adds
# How the names end of the result columns that a user is unlikely to have, unlike `label`, `confidence` or `score`.
_DISTINCTIVE = ("finish_reason", "probabilities", "scored_tokens", "choice_tokens", "ranking", "embedding")


@dataclass(frozen=True, kw_only=True)
class LoadCounts:
    """Counts of rows."""

    loaded: int = 0
    duplicates: int = 0
    failed_and_kept: int = 0
    failed_and_left_out: int = 0
    # By carried column, where the input replaced a value with another.
    changed: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "LoadCounts") -> "LoadCounts":
        return LoadCounts(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def result_names(schema: pa.Schema) -> list[str]:
    """The columns before the carried ones."""
    return list(schema.names[: max(map(schema.names.index, LAST_FIELDS)) + 1])


class Load:
    """In its statements `earlier` is a row of the table and `staged` one of the job."""

    def __init__(self, target: Target, name: str, schema: pa.Schema, *, in_chunks: bool) -> None:
        self._target, self._name, self._table = target, name, target.table(name)
        self._schema, self._in_chunks = schema, in_chunks
        self._key = ["custom_id", "chunk"] if in_chunks else ["custom_id"]
        self._same_key = " AND ".join(f"earlier.{name} = staged.{name}" for name in self._key)
        self._results = [name for name in result_names(schema) if name not in self._key]
        self._answers = [name for name in self._results if name not in _BOOKKEEPING]
        self._carried = [name for name in schema.names if name not in (*self._key, *self._results, MODEL_COLUMN)]
        self._present: dict[str, Column] = {}

    def run(self, batches: Iterable[pa.Table], *, mix_models: bool) -> LoadCounts:
        self._stage(batches)
        duplicates = self._unstage_duplicates()
        self._target.lock(self._name)
        self._present = self._columns()
        self._refuse_to_overwrite_user_columns()
        self._add_columns()
        self._before_merge()
        kept, left_out = self._unstage_failures_with_answers(), self._unstage_failures_with_nulls()
        if "embedding" in self._answers and "embedding" in self._present:
            vectors = VectorColumn(self._target, self._name, STAGED, self._same_key)
            vectors.prepare(self._present["embedding"].type, mix_models=mix_models)
        changed = self._count_changes()
        loaded = self._update() + self._insert()
        if self._in_chunks:
            self._delete_surplus_chunks()
        return LoadCounts(
            loaded=loaded, duplicates=duplicates, failed_and_kept=kept, failed_and_left_out=left_out, changed=changed
        )

    def _columns(self) -> dict[str, Column]:
        """The table's, with their names as the job spells them."""
        key = self._target.column_key
        spellings = {key(name): name for name in self._schema.names}
        return {spellings.get(key(name), name): column for name, column in self._target.columns_of(self._name).items()}

    def _stage(self, batches: Iterable[pa.Table]) -> None:
        target = self._target
        # The table's own types come first: these rows may have only nulls in a column, which shows no type.
        present = {name: column.type for name, column in self._columns().items()}
        types = {new.name: present.get(new.name) or target.type_of(new) for new in self._schema}
        if "embedding" in self._answers:
            types["embedding"] = of_any_width(types["embedding"])
        definition = ", ".join(f"{quoted(name)} {kind}" for name, kind in types.items())
        target.execute(f"CREATE TEMPORARY TABLE {STAGED} ({definition})")
        target.copy(STAGED, list(types.values()), batches)
        target.execute(f"CREATE INDEX {STAGED}_key ON {STAGED} ({', '.join(self._key)})")

    def _unstage_duplicates(self) -> int:
        """Of the rows that share an id, only the first that succeeded is kept."""
        rank = 'RANK() OVER (PARTITION BY custom_id ORDER BY error_code IS NOT NULL, "row")'
        return self._unstage(
            f'"row" IN (SELECT "row" FROM (SELECT "row", {rank} AS place FROM {STAGED}) AS ranked WHERE place > 1)'
        )

    def _refuse_to_overwrite_user_columns(self) -> None:
        """A load adds its columns together, so a result column without the others belongs to the user."""
        bookkeeping, answers = _BOOKKEEPING & self._present.keys(), set(self._answers) & self._present.keys()
        distinctive = {name for name in self._present if name.endswith(_DISTINCTIVE)}
        if len(bookkeeping) <= len(_BOOKKEEPING) // 2:
            own = bookkeeping | answers
        else:
            own = answers if distinctive and not distinctive & answers else set()
        # Vectors, with their spans, have their own rule, which lets a load replace those from elsewhere.
        for name in sorted(own - {"embedding", "embeddings", "chunk_start", "chunk_end"}):
            if self._target.query(f"SELECT 1 FROM {self._table} WHERE {quoted(name)} IS NOT NULL LIMIT 1"):
                raise UsageError(
                    f"the table {self._name} has values of its own in the column {name}, which the results would "
                    "overwrite; rename that column, or name another table"
                )

    def _add_columns(self) -> None:
        target = self._target
        missing = [f"{quoted(new.name)} {target.type_of(new)}" for new in self._schema if new.name not in self._present]
        if self._present:
            for column in missing:
                target.execute(f"ALTER TABLE {self._table} ADD COLUMN {column}")
        else:
            target.execute(f"CREATE TABLE {self._table} ({', '.join(missing)}, PRIMARY KEY ({', '.join(self._key)}))")

    def _before_merge(self) -> None:
        """The table is locked, and has all the columns."""

    def _unstage_failures_with_answers(self) -> int:
        """A failed row would replace a good answer with null."""
        present = [quoted(name) for name in self._answers if name in self._present]
        has_answer = " OR ".join(f"earlier.{name} IS NOT NULL" for name in present)
        answered = f"SELECT 1 FROM {self._table} AS earlier WHERE earlier.custom_id = staged.custom_id"
        return self._unstage(f"error_code IS NOT NULL AND EXISTS ({answered} AND ({has_answer or 'FALSE'}))")

    def _unstage_failures_with_nulls(self) -> int:
        """A failed row that cannot be inserted would cost the whole load."""
        required = [name for name, column in self._present.items() if column.is_required]
        lacks = " OR ".join(f"{quoted(name)} IS NULL" if name in self._schema.names else "TRUE" for name in required)
        return self._unstage(f"error_code IS NOT NULL AND {self._is_new()} AND ({lacks or 'FALSE'})")

    def _count_changes(self) -> Counter[str]:
        names = [name for name in self._updated_carried() if name in self._present]
        if not names:
            return Counter()
        # As text, since not every type can be compared.
        differs = "COUNT(*) FILTER (WHERE CAST(earlier.{0} AS text) <> CAST(staged.{0} AS text))"
        (counts,) = self._target.query(
            f"SELECT {', '.join(differs.format(quoted(name)) for name in names)} "
            f"FROM {STAGED} AS staged JOIN {self._table} AS earlier ON {self._same_key}"
        )
        return +Counter(dict(zip(names, counts, strict=True)))

    def _update(self) -> int:
        """No upsert: that needs a value for each of the user's NOT NULL columns, even in a row that exists."""
        changes = ", ".join(f"{name} = {value}" for name, value in self._new_values().items())
        return self._target.execute(
            f"UPDATE {self._table} AS earlier SET {changes} FROM {STAGED} AS staged WHERE {self._same_key}"
        )

    def _new_values(self) -> dict[str, str]:
        values = {name: f"staged.{name}" for name in map(quoted, self._results)}
        vector = ["embedding", MODEL_COLUMN] if "embedding" in self._answers else []
        for name in map(quoted, [*self._updated_carried(), *vector]):
            values[name] = f"COALESCE(staged.{name}, earlier.{name})"
        return values | {quoted(name): "NULL" for name in (REQUEST_HASH, ROW_HASH) if name in self._present}

    def _insert(self) -> int:
        values = {name: quoted(name) for name in self._schema.names}
        for name in self._carried:
            if name in self._present and (default := self._present[name].default):
                values[name] = f"COALESCE({quoted(name)}, {default})"
        # ON CONFLICT also makes the database refuse a table whose key is not unique.
        return self._target.execute(
            f"INSERT INTO {self._table} ({', '.join(map(quoted, values))}) SELECT {', '.join(values.values())} "
            f"FROM {STAGED} AS staged WHERE {self._is_new()} ON CONFLICT ({', '.join(self._key)}) DO NOTHING"
        )

    def _delete_surplus_chunks(self) -> None:
        """An edited text can have fewer chunks than it had."""
        self._target.execute(
            f"DELETE FROM {self._table} AS earlier "
            f"WHERE custom_id IN (SELECT custom_id FROM {STAGED} WHERE error_code IS NULL) "
            f"AND NOT EXISTS (SELECT 1 FROM {STAGED} AS staged WHERE {self._same_key})"
        )

    def _updated_carried(self) -> list[str]:
        """Vectors that a job only carries are of no known model, so they replace none that is on record."""
        return [name for name in self._carried if name != "embedding" or MODEL_COLUMN not in self._present]

    def _is_new(self) -> str:
        return f"NOT EXISTS (SELECT 1 FROM {self._table} AS earlier WHERE {self._same_key})"

    def _unstage(self, condition: str) -> int:
        return self._target.execute(f"DELETE FROM {STAGED} AS staged WHERE {condition}")
