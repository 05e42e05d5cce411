"""The content of uploaded files, kept in storage as numbered parts, so that no step holds more than one."""

import hashlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from ovbatch_api.errors import NO_RETRY, ApiError
from ovbatch_api.services.quota import Quota
from ovbatch_core.backend import Backend
from ovbatch_core.domain.batch_requests import StoredFile
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import DamagedError, UnavailableError, UsageError
from ovbatch_core.readers.inputs.base import LocalFile
from ovbatch_core.readers.inputs.record_file import RecordFile
from ovbatch_core.scratch import scratch_folder

_PART_BYTES = 8 * 2**20
# An upload keeps its next part in memory, even while it stalls. So beyond this many at once, they get small parts.
_MAX_UPLOADS_WITH_LARGE_PARTS = 16
_SMALL_PART_BYTES = 2**19
_CHECKSUMS = "checksums"  # a line for each part; an upload of format 1 has none


class Upload:
    """A file that is arriving."""

    def __init__(self, backend: Backend, part_bytes: int) -> None:
        self._quota = Quota(backend)
        self._allowed_bytes = self._quota.bytes_left()
        self.id = backend.files.begin_upload()
        self.size = 0
        self._backend = backend
        self._part_bytes = part_bytes
        self._checksums: list[bytes] = []
        self._pending = bytearray()

    def write(self, content: bytes) -> None:
        self._pending += content
        self.size += len(content)
        if self.size > self._allowed_bytes:
            raise self._quota.too_many_bytes()
        if len(self._pending) >= self._part_bytes:
            self._store_part()

    def finish(self, name: str, lifetime: float | None) -> StoredFile:
        if self._pending:
            self._store_part()
        self._backend.storage.write(f"{_folder(self.id)}/{_CHECKSUMS}", pa.py_buffer(b"\n".join(self._checksums)))
        return self._backend.files.finish_upload(self.id, name, self.size, lifetime)

    def _store_part(self) -> None:
        _require_room(self._backend, self._backend.storage.location, len(self._pending))
        self._backend.storage.write(f"{_folder(self.id)}/{len(self._checksums)}", pa.py_buffer(self._pending))
        self._checksums.append(_checksum(self._pending))
        self._pending = bytearray()


class Uploads:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._arriving: set[str] = set()

    def through(self, backend: Backend) -> "Uploads":
        """A team's view of them. The uploads that arrive through it have their leases renewed by this one."""
        view = Uploads(backend)
        view._arriving = self._arriving
        return view

    @contextmanager
    def receiving(self, stated_bytes: int = 0) -> Iterator[Upload]:
        _require_room(self._backend, self._backend.storage.location, stated_bytes)
        is_crowded = len(self._arriving) >= _MAX_UPLOADS_WITH_LARGE_PARTS
        upload = Upload(self._backend, _SMALL_PART_BYTES if is_crowded else _PART_BYTES)
        self._arriving.add(upload.id)
        try:
            yield upload
        except BaseException:
            with suppress(UnavailableError):  # its lease then runs out, to the same effect
                self._backend.files.delete(upload.id)
                self._purge(upload.id)
            raise
        finally:
            self._arriving.remove(upload.id)

    def get(self, file_id: str) -> StoredFile:
        file = self._backend.files.get(file_id)
        if file.job_id:
            raise UsageError(f"{file.id} holds the results of {file.job_id}; upload the input with the purpose batch")
        return file

    def content(self, file: StoredFile) -> Generator[bytes, None, None]:
        """Every part is checked before the first is given, since a download cannot name a failure halfway."""
        try:
            if (size := sum(map(len, self._parts(file)))) != file.size:
                raise DamagedError(f"the parts of {file.id} hold {size:,} bytes of {file.size:,}")
            yield from self._parts(file)
        except DamagedError as error:
            raise DamagedError(f"{error}; upload {file.name} again") from error

    def records(
        self, file: StoredFile, reading: ReadOptions, warn: Callable[[str], None], *, is_record_file: bool = False
    ) -> Iterator[Record]:
        """The readers want a whole local file. It is made at the first record, while ingest renews its lease."""
        try:
            _require_room(self._backend, tempfile.gettempdir(), file.size or 0)
            with scratch_folder() as folder:
                with (copy := folder / "input").open("wb") as stream:
                    stream.writelines(self.content(file))
                yield from (RecordFile if is_record_file else LocalFile)(file.name, reading, copy).records(warn)
        except OSError as error:
            raise UnavailableError(f"the server cannot write a temporary file: {error.strerror}") from None

    def clean_up(self) -> None:
        """Renews the leases of the uploads in progress, and frees the storage of those that are deleted or expired."""
        if arriving := self._arriving.copy():
            self._backend.files.renew_uploads(arriving)
        for file_id in self._backend.files.unwanted_uploads():
            self._purge(file_id)

    def _parts(self, file: StoredFile) -> Iterator[bytes]:
        storage, folder = self._backend.storage, _folder(file.id)

        def read(name: int | str) -> bytes:
            with storage.open(f"{folder}/{name}") as stored:
                return bytes(stored.read())

        checksums = read(_CHECKSUMS).split(b"\n") if storage.holds(f"{folder}/{_CHECKSUMS}") else None
        numbers, left = itertools.count(), file.size or 0
        while left > 0:
            part = read(number := next(numbers))
            if checksums and checksums[number : number + 1] != [_checksum(part)]:
                raise DamagedError(f"{storage.location}/{folder}/{number} is damaged (it does not match its checksum)")
            left -= len(part)
            yield part

    def _purge(self, file_id: str) -> None:
        self._backend.storage.remove_folder(_folder(file_id))
        self._backend.files.mark_purged(file_id)


def _require_room(backend: Backend, location: str, size: int) -> None:
    """On a full disk, the database and the results of running jobs would fail too."""
    if location.startswith("s3://"):
        return
    reserve = backend.settings.min_free_mb
    with suppress(OSError):  # the write will name the cause
        folder = next(filter(Path.exists, (Path(location), *Path(location).parents)))
        if shutil.disk_usage(folder).free - size < reserve * 10**6:
            lack = f"this file would leave under {reserve:,} MB free in {location} (OVBATCH_MIN_FREE_MB)"
            raise ApiError(507, "insufficient_storage", f"{lack}; delete old batches and files", headers=NO_RETRY)


def _checksum(part: bytes | bytearray) -> bytes:
    return hashlib.sha256(part).hexdigest().encode()


def _folder(file_id: str) -> str:
    return f"files/{file_id}"
