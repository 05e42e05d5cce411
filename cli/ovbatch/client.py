"""The Python client: rows in, an Arrow table out, on this machine or through a server."""

import os
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import SecretStr

from ovbatch.connections import connect
from ovbatch.connections.base import JobProgress, WorkerOptions
from ovbatch.connections.submission import Submission
from ovbatch_core.constants import Precision
from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.json_codec import dump_json
from ovbatch_core.protocol.arguments import parse_arguments
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.settings import read_settings
from ovbatch_core.writers.destination import Output
from ovbatch_worker.engines.device import Device

Rows: TypeAlias = str | os.PathLike[str] | pa.Table | Iterable[Mapping[str, Any]]


class Client:
    """It reads the same OVBATCH_ variables as the command. With no URL and no broker, `wait` does the work itself.

    with ovbatch.Client() as client:
        job = client.submit([{"text": "Hello"}], model="sentence-transformers/all-MiniLM-L6-v2")
        table = client.results(client.wait(job))
    """

    def __init__(self, url: str | None = None, *, api_key: str | None = None, device: str = "CPU") -> None:
        given = {"url": url, "api_key": api_key and SecretStr(api_key)}
        settings = read_settings().model_copy(update={name: value for name, value in given.items() if value})
        self._resources = ExitStack()
        self._jobs = self._resources.enter_context(connect(settings, WorkerOptions(Device(device.upper()))))

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also ends the worker that `wait` keeps loaded from job to job."""
        self._resources.close()

    def submit(
        self,
        rows: Rows,
        *,
        model: str | None = None,
        precision: Precision = "exact",
        priority: int = 0,
        strict: bool = False,
        **options: Any,
    ) -> Batch:
        """`rows` is a path, an Arrow table or dicts. `options` are `ovbatch submit`'s, such as max_tokens or prefix."""
        job_options, reading = parse_arguments(options)
        with tempfile.TemporaryDirectory(prefix="ovbatch-") as folder:
            submission = Submission(
                _as_file(rows, Path(folder)),
                model=model,
                precision=precision,
                options=job_options,
                reading=reading,
                priority=priority,
                strict=strict,
            )
            return self._jobs.submit(submission)

    def status(self, job: Batch | str) -> Batch:
        return self._jobs.status(_id_of(job))

    def wait(self, job: Batch | str, *, timeout: float | None = None) -> Batch:
        """Until the job ends, in whichever way. After a TimeoutError the job is kept, and can be waited for again."""
        batch, start = self.status(job), time.monotonic()

        def check_timeout(progress: JobProgress) -> None:
            if timeout is not None and time.monotonic() - start > timeout and not progress.batch.status.is_final:
                reason = progress.batch.waiting_reason
                raise TimeoutError(f"{batch.id} has not ended after {timeout} s" + (f": {reason}" if reason else ""))

        return self._jobs.finish(batch.id, check_timeout)

    def results(self, job: Batch | str, *, partial: bool = False) -> pa.Table:
        """One row for each input row, in order. A row that failed has its `error_code` and `error_message` set."""
        batch = self.status(job)
        if batch.status != "completed" and not partial:
            done = f"{batch.finished_rows:,} of {batch.request_counts.total:,} rows done"
            raise OvbatchError(f"{batch.id} is {batch.status.value}, with {done}; pass partial=True for those rows")
        with tempfile.TemporaryDirectory(prefix="ovbatch-") as folder:
            self._jobs.write_results(batch.id, Output(path := Path(folder, "results.parquet")))
            return pq.read_table(path)

    def cancel(self, job: Batch | str) -> Batch:
        return self._jobs.cancel(_id_of(job))

    def retry(self, job: Batch | str, **overrides: Any) -> Batch:
        """Runs the failed, unfinished and lost rows again, with `overrides` above the rows' own options."""
        return self._jobs.retry(_id_of(job), overrides)

    def delete(self, job: Batch | str) -> None:
        self._jobs.delete(_id_of(job))


def _id_of(job: Batch | str) -> str:
    return job if isinstance(job, str) else job.id


def _as_file(rows: Rows, folder: Path) -> Path | str:
    if isinstance(rows, str | os.PathLike):
        return os.fspath(rows)
    if isinstance(rows, pa.Table):
        pq.write_table(rows, path := folder / "rows.parquet")
        return path
    with (path := folder / "rows.jsonl").open("wb") as file:
        for number, row in enumerate(rows):
            try:
                file.write(dump_json(dict(row)) + b"\n")
            except (TypeError, ValueError, AttributeError) as error:
                raise UsageError(f"row {number} is not a dict of JSON values: {error}") from None
    return path
