"""A job's results as the bytes of a download. Nothing is kept: they are rendered from the recorded files."""

import itertools
import os
import threading
from collections.abc import Generator, Iterator
from typing import Literal
from urllib.parse import quote

from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from ovbatch_core.backend import Backend
from ovbatch_core.domain.batch_requests import StoredFile
from ovbatch_core.domain.results import Result
from ovbatch_core.jobs.export import Answered, Export
from ovbatch_core.storage.job_files import JobFiles
from ovbatch_core.writers.destination import WRITERS

Format = Literal["jsonl", "parquet", "csv", "outcomes"]

_CHUNK_BYTES = 2**18


class ResultFile(Export):
    """OpenAI's output file, of the rows that succeeded, or its error file, of the others."""

    def __init__(self, backend: Backend, file: StoredFile) -> None:
        assert file.job_id is not None
        super().__init__(backend, backend.jobs.get(file.job_id))
        params = backend.batch_requests.of([file.job_id]).get(file.job_id)
        self.widths = None  # it leaves rows out
        self._inputs = JobFiles(backend.storage, file.job_id)
        self._wants_errors = file.id.endswith("-error")
        self._has_expired = params is not None and params.has_expired(self.job)

    def windows(self) -> Iterator[Answered]:
        for window, answered in enumerate(super().windows()):
            if self._wants_errors and self._has_expired:
                results = {row.number: result for row, result in answered}
                rows = (stored.load() for stored in self._inputs.read_window(window))
                answered = [(row, results.get(row.number) or _expired(row.number)) for row in rows]
            yield [(row, result) for row, result in answered if bool(result.error_code) == self._wants_errors]


def _expired(row: int) -> Result:
    return Result(row=row, error_code="batch_expired", error_message="the completion window ended before this row ran")


def rendered(export: Export, kind: Format = "jsonl") -> Generator[bytes, None, None]:
    """The writers push and a response pulls, so a pipe joins them. A reader that leaves breaks it, and ends both."""
    reading_end, writing_end = os.pipe()
    failures: list[Exception] = []

    def write() -> None:
        try:
            with os.fdopen(writing_end, "wb", _CHUNK_BYTES) as stream:
                WRITERS[kind](export, stream)
        except Exception as error:
            failures.append(error)

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    with os.fdopen(reading_end, "rb") as stream:
        # The last chunk waits for the writer to end, so a short download that fails is an error and not half a file.
        while len(chunk := stream.read(_CHUNK_BYTES)) == _CHUNK_BYTES:
            yield chunk
    writer.join()
    if failures:
        raise failures[0]
    yield chunk


def attachment(chunks: Generator[bytes, None, None], name: str, size: int | None = None) -> StreamingResponse:
    """A browser saves it and never shows it, whatever the name or the content."""
    headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
    if size is not None:
        headers["content-length"] = str(size)
    first = next(chunks)  # before the headers, while a failure can still set the status
    closing = BackgroundTask(chunks.close)  # Starlette does not close the iterator of a reader that has left
    body = itertools.chain([first], chunks)
    return StreamingResponse(body, headers=headers, media_type="application/octet-stream", background=closing)
