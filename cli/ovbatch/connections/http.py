"""Jobs reached through `ovbatch serve`. This process then needs no access to the database or the storage."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO
from urllib.parse import quote

import httpx
from pydantic import SecretStr

from ovbatch.connections.base import Connection, WorkerOptions, log_resumption
from ovbatch.connections.submission import Submission
from ovbatch_core.domain.read_options import Warn
from ovbatch_core.errors import NotFoundError, OvbatchError, UnavailableError, UsageError, no_such_job
from ovbatch_core.jobs.preview.examples import Example
from ovbatch_core.protocol.follow import Cursor, ResultPage
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.protocol.submit import SubmitRequest, SubmitResponse
from ovbatch_core.readers.inputs.base import LocalFile
from ovbatch_core.readers.inputs.record_file import RecordFile, as_upload
from ovbatch_core.settings import refusing_bad_http_variables
from ovbatch_core.writers.destination import Output

log = logging.getLogger(__name__)

_TIMEOUT = httpx.Timeout(120, connect=5)
# Ingest, the check of stored files and the first byte of a table take as long as the job is large.
_NO_TIMEOUT = httpx.Timeout(None, connect=5)
# The upload is deleted once it has been read. This is for a client that is killed before then.
_UPLOAD_SECONDS = 86_400
_PAGE_SIZE = 100


class HttpConnection(Connection):
    def __init__(self, url: str, api_key: SecretStr | None, worker_options: WorkerOptions) -> None:
        self._worker_options = worker_options
        address = _parse_url(url)
        self._location = str(address.copy_with(userinfo=b"", query=None))
        key = {"authorization": b"Bearer " + api_key.get_secret_value().encode()} if api_key else {}
        headers = httpx.Headers(key)  # type: ignore[arg-type]
        with refusing_bad_http_variables():
            self._http = httpx.Client(base_url=address, headers=headers, timeout=_TIMEOUT)

    def close(self) -> None:
        self._http.close()

    def submit(self, submission: Submission, warn: Warn = log.warning) -> Batch:
        if submission.destination:
            # Or any client could make the workers connect to any address, or write to any file.
            raise UsageError("a server takes no table; use `run --to-table`, or `results --wait --to-table`")
        with submission.open() as source, as_upload(source, warn) as upload:
            return self._submit(submission, upload, submission.reading_key(upload), warn)

    def submit_or_resume(self, submission: Submission) -> Batch:
        with submission.open() as source, as_upload(source, log.warning) as upload:
            key = submission.resume_key(upload)
            for batch in self._request("GET", "v1/jobs", params={"resume_key": key}, timeout=_NO_TIMEOUT):
                return log_resumption(Batch.model_validate(batch), submission)
            return self._submit(submission, upload, key, log.warning)

    def mark_delivered(self, job_id: str) -> None:
        self._request("POST", f"v1/jobs/{_path_segment(job_id)}/delivered")

    def status(self, job_id: str) -> Batch:
        return Batch.model_validate(self._request("GET", _batch_path(job_id)))

    def newest(self, limit: int | None) -> list[Batch]:
        return list(itertools.islice(self._all_batches(), limit))

    def cancel(self, job_id: str) -> Batch:
        return Batch.model_validate(self._request("POST", f"{_batch_path(job_id)}/cancel"))

    def retry(self, job_id: str, overrides: Mapping[str, Any]) -> Batch:
        body = {"overrides": dict(overrides)}
        reply = self._request("POST", f"{_batch_path(job_id)}/retry", json=body, timeout=_NO_TIMEOUT)
        return Batch.model_validate(reply)

    def delete(self, job_id: str) -> None:
        self._request("DELETE", _batch_path(job_id))

    def write_results(self, job_id: str, output: Output) -> None:
        wanted = {"format": output.format, "changed_only": output.changed_only, "partial": True}

        def download(stream: BinaryIO) -> None:
            with self._response(
                "GET", f"{_batch_path(job_id)}/results", params=wanted, timeout=_NO_TIMEOUT
            ) as response:
                stream.writelines(response.iter_bytes())

        output.write_with(download, job_id=job_id)

    def new_results(self, job_id: str, cursor: Cursor) -> ResultPage:
        reply = self._request("POST", f"v1/jobs/{_path_segment(job_id)}/follow", content=cursor.model_dump_json())
        return ResultPage.model_validate(reply)

    def examples(self, job_id: str) -> list[Example]:
        return list(self._request("GET", f"v1/jobs/{_path_segment(job_id)}/examples"))

    def _submit(self, submission: Submission, upload: LocalFile, resume_key: str, warn: Warn) -> Batch:
        new = submission.new_job(resume_key)
        form = {"purpose": "batch", "expires_after[seconds]": str(_UPLOAD_SECONDS)}
        with upload.file.open("rb") as stream:
            file_id = self._request("POST", "v1/files", data=form, files={"file": (new.input_name, stream)})["id"]
        try:
            request = SubmitRequest(
                input_file_id=file_id,
                is_record_file=isinstance(upload, RecordFile),
                reading=submission.reading,
                strict=submission.strict,
                **{name: value for name, value in vars(new).items() if name != "destination"},
            )
            reply = self._request("POST", "v1/jobs", content=request.model_dump_json(), timeout=_NO_TIMEOUT)
        finally:
            with suppress(OvbatchError):
                self._request("DELETE", f"v1/files/{file_id}")
        response = SubmitResponse.model_validate(reply)
        for warning in response.warnings:
            warn(warning)
        return response.batch

    def _all_batches(self) -> Iterator[Batch]:
        cursor: dict[str, str] = {}
        while True:
            page = self._request("GET", "v1/batches", params={"limit": _PAGE_SIZE, **cursor})
            yield from map(Batch.model_validate, page["data"])
            if not page["has_more"]:
                return
            cursor = {"after": page["last_id"]}

    def _request(self, method: str, path: str, **arguments: Any) -> Any:
        with self._response(method, path, **arguments) as response:
            try:
                return response.json() if response.read() else None
            except ValueError:
                raise self._unexpected_response(response) from None

    @contextmanager
    def _response(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **arguments) as response:
                if not response.is_success:
                    raise self._failure(response)
                yield response
        except httpx.LocalProtocolError:
            # Its own text would quote the header.
            raise UsageError("OVBATCH_API_KEY has a character that cannot stand in an HTTP header") from None
        except httpx.HTTPError as error:
            raise UnavailableError(f"cannot use the server {self._location}: {error}") from None

    def _failure(self, response: httpx.Response) -> OvbatchError:
        response.read()
        try:
            message = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            return self._unexpected_response(response)
        if response.status_code == 401:
            return UsageError(f"the server {self._location} wants its key; set OVBATCH_API_KEY to it")
        kinds = {400: UsageError, 403: UsageError, 404: NotFoundError, 413: UsageError, 503: UnavailableError}
        return kinds.get(response.status_code, OvbatchError)(message)

    def _unexpected_response(self, response: httpx.Response) -> OvbatchError:
        answer = f"{self._location} answers {response.status_code} {response.reason_phrase}"
        if response.is_server_error:  # as a proxy does while the server restarts
            return UnavailableError(answer)
        return UsageError(f"{answer}, and not as `ovbatch serve` would; check OVBATCH_URL")


def _parse_url(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host and 0 < (address.port or 80) < 2**16:
            return address
    raise UsageError("OVBATCH_URL is no URL; write http://HOST:8000")


def _batch_path(job_id: str) -> str:
    return f"v1/batches/{_path_segment(job_id)}"


def _path_segment(job_id: str) -> str:
    """An id that is empty, or has dots or slashes, would name another route."""
    if not job_id.strip(".") or "/" in job_id:
        raise no_such_job(job_id)
    return quote(job_id, safe="", errors="replace")
