"""Lists and removes what the model cache holds."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ovbatch_core.constants import Precision
from ovbatch_core.errors import ModelError
from ovbatch_worker.models.cache import folder_of, locked
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.source import Source, full_name

_STORED_PRECISIONS: tuple[Precision, ...] = ("exact", "int8", "int4")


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
    entries = [entry for source in _sources(cache).values() for entry in _entries(cache, source)]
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
    return {record: Source.load(record) for record in cache.glob("sources/*.json")}


def _entries(cache: Path, source: Source) -> Iterator[CachedModel]:
    for fingerprint in source.fingerprints:
        for precision in _STORED_PRECISIONS:
            folder = folder_of(cache, fingerprint, precision)
            if folder.exists():
                model, is_current = (
                    PreparedModel.load(folder, precision),
                    fingerprint == source.fingerprints[-1],
                )
                yield CachedModel(source.name, source.base, model, _disk_bytes(folder), is_current)


def _remove(folder: Path) -> int:
    with Progress(folder.name) as progress, locked(folder, progress) as unfinished:
        size = _disk_bytes(folder)
        # Renamed first, so that a removal that is cut short leaves nothing that looks ready.
        shutil.rmtree(folder.rename(unfinished))
    return size


def _disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())
