"""One sync: it reads the whole source, computes what has changed, and changes the table in one transaction."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import pyarrow.parquet as pq

from ovbatch.connections.base import Connection, OnProgress, WorkerOptions
from ovbatch.connections.submission import Submission
from ovbatch.sync.changes import Changes
from ovbatch.sync.job import SyncJob
from ovbatch.sync.plan import Span, SyncPlanner, TableState
from ovbatch.sync.table_rows import TableRows, whole_job
from ovbatch_core.domain.jobs import JobOptions, TableDestination
from ovbatch_core.domain.requests import TextRequest
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.jobs.validation import RowValidator
from ovbatch_core.scratch import scratch_folder
from ovbatch_core.settings import Settings
from ovbatch_core.writers.sql.dialects import open_target
from ovbatch_core.writers.sql.mirror import Mirror
from ovbatch_core.writers.sql.upsert import suggest_search, url_of
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.prepared import PreparedModel

if TYPE_CHECKING:
    from ovbatch_worker.inference.planner import Planner

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SyncOptions:
    table: TableDestination
    delete_missing: bool = False
    allow_mass_delete: bool = False
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class SyncCounts:
    """The first five add up to the source's rows. With chunks, all but `computed` count documents."""

    unchanged: int = 0
    new: int = 0
    changed: int = 0
    updated: int = 0  # with no computing
    failed: int = 0
    missing: int  # in the table, and not in the source
    deleted: int
    computed: int  # the rows or chunks that went to the model

    def lines(self, unit: str, *, dry_run: bool) -> Iterator[tuple[str, str]]:
        kinds = {name: getattr(self, name) for name in ("new", "changed", "updated", "unchanged", "failed")}
        yield "source", ", ".join(f"{count:,} {name}" for name, count in kinds.items() if count) or "empty"
        yield "to compute" if dry_run else "computed", f"{self.computed:,} {unit}{'s' * (self.computed != 1)}"
        if self.deleted:
            yield "to delete" if dry_run else "deleted", f"{self.deleted:,} that left the source"
        elif self.missing:
            yield "kept", f"{self.missing:,} that left the source; --delete-missing removes them"


def sync_table(
    jobs: Connection,
    submission: Submission,
    asked: SyncOptions,
    worker: WorkerOptions,
    settings: Settings,
    on_progress: OnProgress = lambda _: None,
) -> SyncCounts:
    _check_options(submission, asked)
    options = submission.new_job().options
    with ExitStack() as stack:
        name, target = asked.table.name, stack.enter_context(open_target(url_of(asked.table, settings)))
        if not asked.dry_run:
            stack.enter_context(target.reserve(name, lambda: log.info("Waiting for another sync of %s to end.", name)))
        table = Mirror(target, name, in_chunks=bool(options.chunk))
        source = stack.enter_context(submission.open())
        model = prepare(
            submission.model or "",
            settings.model_cache,
            precision=submission.precision,
            base=worker.base,
            trust_remote_code=worker.trust_remote_code,
        )
        validator, state = RowValidator(submission.model, options), TableState(table.hashes())
        planner = SyncPlanner(
            state,
            validator,
            options,
            model_version=f"{model.fingerprint}/{submission.precision}",
            cut=_chunker(model, options) if options.chunk else None,
            kept_columns=asked.table.kept_columns,
        )
        folder = stack.enter_context(scratch_folder())
        job = SyncJob(jobs, name, f"{target.location}/{name}")
        changes = Changes(folder, job.input_name)
        changes.collect(source.records(), planner.plan)
        _check_source(submission, asked, validator, planner)
        deleted = _count_to_delete(submission.name, asked, planner, state)
        computed = changes.requests
        if not asked.dry_run:
            results = None
            if changes.requests:
                path = folder / "results.parquet"
                batch = job.compute(submission, changes.requests_file, path, model.fingerprint, on_progress)
                computed -= batch.reused_rows + batch.repeated_rows
                results = stack.enter_context(closing(pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)))
            if changes.written or deleted:
                rows = TableRows(changes, results, whole_job(validator, options, model), table.columns)
                gone = planner.missing_ids() if deleted else ()
                table.apply(rows.schema, rows, rows.answers, gone, mix_models=asked.table.mix_models)
                if rows.failures:
                    log.warning("%s", "\n  ".join(["Rows failed in the model, such as:", *rows.failures]))
                if not table.columns:
                    suggest_search(target, name)
            job.delete_all()
    return SyncCounts(**changes.actions, missing=planner.missing, deleted=deleted, computed=computed)


def _check_options(submission: Submission, asked: SyncOptions) -> None:
    options = submission.options
    refusals = {
        "sync needs --model, which is part of each row's hash": not submission.model,
        "sync takes no --reuse: the table holds the earlier results": options.reuse,
        "sync takes no --calibrate, which makes each row's answer depend on the others": options.calibrate,
        "sync reports no metrics, so it takes no --gold-column; use run": options.gold_column,
        "sync reports no metrics, so it takes no --group-by; use run": options.group_by,
        "sync needs --json-schema with --flatten, to know the table's columns": (
            options.flatten and "response_format" not in options.defaults
        ),
        "--delete-missing needs all of the source, so it does not go with --limit": (
            asked.delete_missing and submission.reading.limit
        ),
        "--allow-mass-delete needs --delete-missing": asked.allow_mass_delete and not asked.delete_missing,
    }
    for message, applies in refusals.items():
        if applies:
            raise UsageError(message)


def _chunker(model: PreparedModel, options: JobOptions) -> Callable[[str], Sequence[Span]]:
    """The tokenizer is loaded for the first text that has changed."""

    @cache
    def planner() -> "Planner":
        from ovbatch_worker.inference.planner import Planner
        from ovbatch_worker.models.tokenizer import Tokenizer

        made = Planner(model, Tokenizer(model), options.model_copy(update={"stable_chunks": True}))
        try:
            made.plan(TextRequest("a"), "")
        except RowError as error:
            raise UsageError(error.message) from None
        return made

    return lambda text: planner().chunk_spans(text)


def _check_source(submission: Submission, asked: SyncOptions, validator: RowValidator, planner: SyncPlanner) -> None:
    if not validator.total and asked.delete_missing:
        return
    is_plain_text = validator.final_shape(submission.name, ()) == "plain" and [*validator.kinds] == ["text"]
    if submission.options.chunk and not is_plain_text:
        raise UsageError('--chunk applies only to plain "text" rows and an embedding model')
    if not planner.identified:
        raise UsageError(f"the rows of {submission.name} have no id, which a sync needs; name one with --id-column")
    validator.final_shape(submission.name, tuple(ErrorCode) if submission.strict else ())
    if unknown := sorted(set(asked.table.kept_columns) - planner.columns):
        raise UsageError(f"--keep-column takes a column that the job carries from its input, not {unknown[0]!r}")
    for warning in validator.warnings():
        log.warning("%s", warning)


def _count_to_delete(name: str, asked: SyncOptions, planner: SyncPlanner, state: TableState) -> int:
    if not asked.delete_missing:
        return 0
    if planner.missing and planner.first_unidentified:
        log.warning("Nothing is deleted, as the row at %s may be one that seems missing.", planner.first_unidentified)
        return 0
    if (planner.missing > state.ids / 2 or not planner.identified) and not asked.allow_mass_delete:
        loss = f"lacks {planner.missing:,} of the table's {state.ids:,} ids" if planner.identified else "has no rows"
        raise UsageError(f"{name} {loss}, so the table is not changed; if that is right, pass --allow-mass-delete")
    return planner.missing
