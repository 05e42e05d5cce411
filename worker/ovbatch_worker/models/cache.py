"""The model cache: each version of a model is prepared once, and appears whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from ovbatch_core.constants import Precision
from ovbatch_core.errors import ModelError
from ovbatch_worker.models.overview import ROUTE_FILE, Overview
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import GGUF_FILE
from ovbatch_worker.models.sources.resolve import Source, full_name

# Raise it when prepared files change in a way that makes the older ones wrong.
FORMAT = 2
# Most folders of format 1 are correct. Each is checked at its first use, and then gets this file.
_CHECKED_FILE = "checked"
_STORED_PRECISIONS: tuple[Precision, ...] = ("exact", "int8", "int4")


def prepare(
    source: str,
    cache: Path,
    *,
    precision: Precision = "exact",
    base: str | None = None,
    trust_remote_code: bool = False,
    announce: Callable[[Overview], None] = lambda overview: None,
) -> PreparedModel:
    """The model that `source` names, a folder, a GGUF file or a Hugging Face `id[@revision][:file]`, ready to load.

    Where it must be downloaded or converted, `announce` is called first. The files of `auto` are those of `exact`.
    """
    with _plain_errors(source, cache), Progress(source) as progress:
        return _prepare(_named(source, base), cache.absolute(), precision, trust_remote_code, progress, announce)


def last_prepared(source: str, cache: Path, precision: Precision, base: str | None) -> PreparedModel | None:
    """What `prepare` gave the last time, with no look at whether the source has changed since."""
    with suppress(OSError, ValueError, TypeError):
        fingerprint = Source.load(record_of(cache, _named(source, base))).fingerprints[-1]
        return _load(cache, fingerprint, precision)
    return None


def describe(
    source: str, cache: Path, *, precision: Precision, base: str | None = None, trust_remote_code: bool = False
) -> Overview:
    """What `prepare` would announce or refuse, with no weights downloaded and nothing prepared."""
    from ovbatch_worker.models.inspection import inspect

    with _plain_errors(source, cache):
        named = _named(source, base)
        with named.preview(with_code=trust_remote_code) as (files, _):
            return inspect(named.name, files, precision, trust_remote_code=trust_remote_code)


def _named(source: str, base: str | None) -> Source:
    if not source.strip():
        raise ModelError("the model's name is empty; give a folder or a Hugging Face id")
    return Source(full_name(source), full_name(base) if base else None)


@contextmanager
def _plain_errors(source: str, cache: Path) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        # Damaged files, a full disk and the libraries' own refusals arrive as every kind of exception.
        cause = " ".join(str(error).split())[:300]
        raise ModelError(
            f"{source} cannot be prepared ({type(error).__name__}: {cause}); "
            f"check that its files are whole, and that {cache} is writable and has room"
        ) from error


def _load(cache: Path, fingerprint: str, precision: Precision) -> PreparedModel:
    folder = _folder_in_use(cache, fingerprint, precision)
    return PreparedModel.load(folder, "exact" if precision == "auto" else precision)


def _folder_in_use(cache: Path, fingerprint: str, precision: Precision) -> Path:
    """The folder in the current format, unless the cache has the model only in format 1."""
    is_old = _folder(cache, fingerprint, 1).exists() and not _folder(cache, fingerprint, FORMAT).exists()
    if precision == "int8":
        # Release 1 may share the cache, and without VNNI it would compute today's int8 wrongly.
        is_old = is_old and _folder(cache, fingerprint, 1, precision).exists()
    return _folder(cache, fingerprint, 1 if is_old else FORMAT, precision)


def _folder(cache: Path, fingerprint: str, version: int, precision: Precision = "exact") -> Path:
    # The others change the arithmetic and not the weights.
    weights = precision if precision in _STORED_PRECISIONS else "exact"
    return cache / f"{fingerprint}-v{version}-{weights}"


def _is_ready(cache: Path, fingerprint: str) -> bool:
    return _folder(cache, fingerprint, FORMAT).exists() or (_folder(cache, fingerprint, 1) / _CHECKED_FILE).exists()


def record_of(cache: Path, source: Source) -> Path:
    key = hashlib.sha256(repr((source.name, source.base)).encode()).hexdigest()[:32]
    return cache / "sources" / f"{key}.json"


@contextmanager
def _locked(path: Path, progress: Progress) -> Iterator[Path]:
    """Keeps other processes away from `path`, and gives a free name beside it for work in progress."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=1)
    except Timeout:
        progress.begin("waiting for another process")
        lock.acquire()
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        # The system frees the lock of a process that is killed, but leaves its files.
        shutil.rmtree(unfinished, ignore_errors=True)
        yield unfinished
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        lock.release()


def _prepare(
    source: Source,
    cache: Path,
    precision: Precision,
    trust_remote_code: bool,
    progress: Progress,
    announce: Callable[[Overview], None],
) -> PreparedModel:
    def inspected(files: dict[str, Path]) -> Overview:
        from ovbatch_worker.models.inspection import inspect

        announce(overview := inspect(source.name, files, precision, trust_remote_code=trust_remote_code))
        return overview

    record = record_of(cache, source)
    stored = Source.load(record) if record.exists() else source
    source, overview = deepcopy(stored), None
    files: dict[str, Path] = {}
    if source.can_change or not _is_ready(cache, source.fingerprints[-1]):
        with source.preview(with_code=trust_remote_code) as (files, must_download):
            overview = inspected(files) if must_download else None
        if must_download:
            files = source.find_files(progress, with_code=trust_remote_code)
        source.update_fingerprint(files, progress)
    fingerprint = source.fingerprints[-1]
    old = _folder(cache, fingerprint, 1)
    if old.exists() and not _is_ready(cache, fingerprint):
        from ovbatch_worker.models.convert.prepare import is_correct

        if is_correct(source.name, files, old, progress, trust_remote_code=trust_remote_code):
            (old / _CHECKED_FILE).touch()
        else:
            progress.note("an earlier ovbatch prepared it wrongly, so compute again what it answered then")

    def convert(folder: Path) -> None:
        from ovbatch_worker.models.convert.prepare import convert
        from ovbatch_worker.models.gguf.unpack import unpack

        (folder / ROUTE_FILE).write_text((overview or inspected(files)).route or "")
        options = {"trust_remote_code": trust_remote_code, "replaces_wrong": old.exists()}
        with TemporaryDirectory(dir=folder) as scratch:
            unpacked = unpack(source.name, files[GGUF_FILE], Path(scratch), progress) if GGUF_FILE in files else files
            convert(source.name, unpacked, fingerprint, folder, progress, **options)
        if source.has_changed(files):
            raise ModelError(f"{source.name} changed while it was read; try again once it is fully written")

    def compress(folder: Path) -> None:
        from ovbatch_worker.models.convert.quantize import compress

        compress(_load(cache, fingerprint, "exact"), precision, folder, progress)

    if not _is_ready(cache, fingerprint):
        _publish(_folder(cache, fingerprint, FORMAT), convert, progress)
    if source != stored:
        with _locked(record, progress):
            source.save(record)
    _publish(_folder_in_use(cache, fingerprint, precision), compress, progress)
    return _load(cache, fingerprint, precision)


def _publish(folder: Path, write: Callable[[Path], None], progress: Progress) -> None:
    """Makes `folder` exist, unless it does, atomically: `write` fills a temporary folder, which is then renamed."""
    if folder.exists():
        return
    with _locked(folder, progress) as unfinished:
        if folder.exists():
            return
        unfinished.mkdir()
        write(unfinished)
        for path in unfinished.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        unfinished.rename(folder)


@dataclass(frozen=True)
class CachedModel:
    source: str
    base: str | None
    model: PreparedModel
    disk_bytes: int
    is_current: bool
    """False for an earlier version of a folder that has been overwritten and prepared again."""


def list_prepared(cache: Path) -> list[CachedModel]:
    """One entry for each name, version and stored precision. `half` uses the files of `exact`."""
    entries = []
    for source in _sources(cache).values():
        for fingerprint, precision in product(source.fingerprints, _STORED_PRECISIONS):
            if (folder := _folder_in_use(cache, fingerprint, precision)).exists():
                model, is_current = PreparedModel.load(folder, precision), fingerprint == source.fingerprints[-1]
                entries.append(CachedModel(source.name, source.base, model, _disk_bytes(folder), is_current))
    return sorted(entries, key=lambda entry: (entry.source, not entry.is_current))


def remove_prepared(source: str, cache: Path) -> int:
    """Removes every version and precision of a model, and returns the bytes that this freed."""
    # A folder that is gone can no longer be told from a Hugging Face id by its name.
    names = {full_name(source), str(Path(source).resolve())}
    sources = _sources(cache)
    records = [record for record, known in sources.items() if known.name in names]
    if not records:
        raise ModelError(f"{source} is not in the model cache; `ovbatch models list` shows what is")
    fingerprints = {fingerprint for record in records for fingerprint in sources.pop(record).fingerprints}
    fingerprints -= {fingerprint for other in sources.values() for fingerprint in other.fingerprints}
    freed = sum(_remove(folder) for unused in fingerprints for folder in list(cache.glob(f"{unused}-*")))
    for record in records:
        record.unlink(missing_ok=True)
    return freed


def _sources(cache: Path) -> dict[Path, Source]:
    sources = {}
    for record in cache.glob("sources/*.json"):
        with suppress(FileNotFoundError):  # another process has just removed that model
            sources[record] = Source.load(record)
    return sources


def _remove(folder: Path) -> int:
    with Progress(folder.name) as progress, _locked(folder, progress) as unfinished:
        size = _disk_bytes(folder)
        try:
            # Renamed first, so that a removal that is cut short leaves nothing that looks ready.
            shutil.rmtree(folder.rename(unfinished))
        except OSError as error:  # Windows refuses while a process has the weights mapped
            raise ModelError(f"cannot remove {folder}: {error.strerror}; stop any worker that has it loaded") from None
    return size


def _disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())
