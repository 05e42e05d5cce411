"""Reads and writes whole files in a local folder or an S3 bucket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from ovbatch_core.errors import DamagedError, UnavailableError, UsageError
from ovbatch_core.locations import S3Object


class Storage:
    """Files by relative path. A file counts only once the database records it, so writes need not be atomic."""

    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        self._is_local = address.scheme != "s3"
        if not self._is_local:
            prefix = S3Object(url)
            self._files, self._root = prefix.file_system(), str(prefix.key)
        elif "://" in url and address.scheme != "file":
            raise UsageError(f"OVBATCH_STORAGE_URL must be a folder or an s3:// URL, not {address.scheme}://")
        else:
            folder = Path(_path_of(address.path) if address.scheme == "file" else url)
            self._files, self._root = fs.LocalFileSystem(), folder.expanduser().absolute().as_posix()

    @property
    def location(self) -> str:
        """Where the files are, without any password."""
        return str(self._root) if self._is_local else f"s3://{self._root}"

    def write(self, path: str, content: pa.Buffer) -> None:
        """Returns once the file would survive a power cut."""
        with self._reporting("write", path):
            if self._is_local:
                _write_durably(Path(self._root, path), content)
            else:
                with self._files.open_output_stream(f"{self._root}/{path}", compression=None) as stream:
                    stream.write(content)

    @contextmanager
    def open(self, path: str) -> Iterator[pa.NativeFile]:
        """A missing file is lost only if its folder is here. Else this may be the wrong storage, or not mounted."""
        with self._reporting("read", path):
            try:
                file = self._files.open_input_file(f"{self._root}/{path}")
            except FileNotFoundError:
                if self.holds_folder(path.rpartition("/")[0]):
                    raise DamagedError(f"{self.location}/{path} is missing") from None
                raise
            with file:
                yield file

    def holds(self, path: str) -> bool:
        with self._reporting("find", path):
            return bool(self._files.get_file_info(f"{self._root}/{path}").is_file)

    def holds_folder(self, folder: str) -> bool:
        with self._reporting("find", folder):
            return bool(self._files.get_file_info(f"{self._root}/{folder}").type == fs.FileType.Directory)

    def names_in(self, folder: str) -> list[str]:
        return [entry.base_name for entry in self._entries(folder)]

    def bytes_in(self, folder: str) -> int:
        return sum(entry.size or 0 for entry in self._entries(folder))

    def remove_file(self, path: str) -> None:
        with self._reporting("remove", path), suppress(FileNotFoundError):
            self._files.delete_file(f"{self._root}/{path}")

    def remove_folder(self, folder: str) -> None:
        with self._reporting("remove", folder), suppress(FileNotFoundError):
            self._files.delete_dir(f"{self._root}/{folder}")

    def _entries(self, folder: str) -> list[fs.FileInfo]:
        with self._reporting("list", folder):
            return list(self._files.get_file_info(fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True)))

    @contextmanager
    def _reporting(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
            is_missing = action == "read" and isinstance(error, FileNotFoundError)
            advice = "; every process needs the same OVBATCH_STORAGE_URL" if is_missing else ""
            raise UnavailableError(f"cannot {action} {self.location}/{path}: {reason}{advice}") from error


def _path_of(url_path: str) -> str:
    from urllib.request import url2pathname  # it knows Windows' drives, and is slow to import

    return url2pathname(url_path)


def _write_durably(path: Path, content: pa.Buffer) -> None:
    new_folders = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if os.name == "posix":
        # A new name is durable only once the folder that lists it is.
        for entry in (path, *new_folders):
            descriptor = os.open(entry.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
