"""Finds the files that a model's name stands for, and hashes them into its fingerprint."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.prepared import GRAPH_FILE
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import (
    ADAPTER_CONFIG,
    GGUF_FILE,
    TOKENIZER_FILES,
    check_gguf_choice,
    has_weights,
    is_gguf,
    model_files,
    read_json,
)

_CHUNK_BYTES = 1 << 22
# The folder itself, Model Server's numbered versions, and sentence-transformers modules.
_SEARCHED = ("*", "[0-9]*/*", "[0-9]*/*/*", "*/config.json", "*/model.safetensors")
# An id with its revision, or with its owner, revision and file. A name that only ends in .gguf is a path.
_HUB_ID = re.compile(r"\w[\w.-]*((/[\w.-]+)?(?<!\.gguf)(@.+)?|/[\w.-]+(@[^:]+)?:.+)")


def full_name(name: str) -> str:
    """A folder's or a file's absolute path, or a Hugging Face id as it is."""
    path = Path(name).expanduser()
    return name if _HUB_ID.fullmatch(name) and not path.exists() else str(path.resolve())


@dataclass
class Source:
    """A model's name, with the downloads and hashes of its last use, so that neither is repeated."""

    name: str
    base: str | None = None
    fingerprints: list[str] = field(default_factory=list)
    """Every version that the name has stood for, the present one last."""
    can_change: bool = True
    """Whether any file is in a user's folder. A download keeps to the commit that was first fetched."""
    downloads: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    """Each file's hash, under a stamp that changes when the file does."""

    @classmethod
    def load(cls, path: Path) -> "Source":
        return cls(**json.loads(path.read_bytes()))

    def save(self, path: Path) -> None:
        unfinished = path.with_suffix(".unfinished")
        with unfinished.open("w") as file:
            json.dump(asdict(self), file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)

    def find_files(self, progress: Progress, *, with_code: bool) -> dict[str, Path]:
        """The model's files by their standard names. An adapter's files replace those of its base."""

        def download(name: str) -> Path:
            from ovbatch_worker.models.sources import hub

            self.downloads[name] = str(hub.download(name, progress, with_code=with_code))
            return Path(self.downloads[name])

        return self._find_files(download, with_code)

    @contextmanager
    def preview(self, *, with_code: bool) -> Iterator[tuple[dict[str, Path], bool]]:
        """`find_files` with placeholders for the weights that are not downloaded, and whether there are any."""
        missing = []
        with ExitStack() as stack:

            def preview(name: str) -> Path:
                from ovbatch_worker.models.sources import hub

                missing.append(name)
                return stack.enter_context(hub.preview(name, with_code=with_code))

            yield self._find_files(preview, with_code), bool(missing)

    def update_fingerprint(self, files: dict[str, Path], progress: Progress) -> None:
        stamps = {name: _stamp(path) for name, path in files.items()}
        changed = [name for name in files if stamps[name] not in self.digests]
        if changed:
            progress.begin("hashing", sum(files[name].stat().st_size for name in changed))
        known = self.digests | {stamps[name]: _digest(files[name], progress) for name in changed}
        self.digests = {stamp: known[stamp] for stamp in stamps.values()}
        listing = "".join(f"{known[stamps[name]]} {name}\n" for name in sorted(files))
        fingerprint = hashlib.sha256(listing.encode()).hexdigest()[:32]
        self.fingerprints = [*(old for old in self.fingerprints if old != fingerprint), fingerprint]

    def has_changed(self, files: dict[str, Path]) -> bool:
        """Whether a file was written to since `update_fingerprint` read it."""
        return any(_stamp(path) not in self.digests for path in files.values())

    def _find_files(self, download: Callable[[str], Path], with_code: bool) -> dict[str, Path]:
        self.can_change = False
        files = self._files_of(self.name, download, with_code)
        if ADAPTER_CONFIG in files and GRAPH_FILE not in files:
            files = _overlaid(self._files_of(self._base_of(files), download, with_code), files)
            if GGUF_FILE in files:
                raise ModelError(f"the base of {self.name} is GGUF; name the original, in safetensors, with --base")
        elif self.base:
            raise ModelError(f"{self.name} is not an adapter, so it has no base; leave out --base")
        if "config.json" not in files and GGUF_FILE not in files:
            raise ModelError(f"{self.name} has no config.json; name the folder that save_pretrained wrote")
        return files

    def _files_of(self, name: str, download: Callable[[str], Path], with_code: bool) -> dict[str, Path]:
        if Path(name).is_absolute():
            self.can_change = True
            place = Path(name)
        elif name in self.downloads and Path(self.downloads[name]).exists():
            place = Path(self.downloads[name])
        else:
            place = download(name)
        if place.is_file() and is_gguf(place):
            return {GGUF_FILE: place}
        if name.endswith(".gguf") and not place.exists():
            raise ModelError(f"there is no file {name}; check the path, or name it as owner/name:FILE on Hugging Face")
        if not place.is_dir():
            raise ModelError(f"{name} is not a folder; name a model's folder, its GGUF file or its Hugging Face id")
        paths = [path.relative_to(place).as_posix() for pattern in _SEARCHED for path in place.glob(pattern)]
        names = model_files(paths, place.joinpath, with_code=with_code)
        if not has_weights(names):
            check_gguf_choice(name, paths, "/")
            raise ModelError(
                f"{name} holds no weights; it needs model.safetensors, pytorch_model.bin, "
                "adapter_model.safetensors or openvino_model.xml"
            )
        return {standard: place / path for standard, path in names.items()}

    def _base_of(self, adapter: dict[str, Path]) -> str:
        if self.base:
            return self.base
        settings = read_json(adapter[ADAPTER_CONFIG])
        stated, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        base = full_name(stated or "")
        if stated and not Path(base).is_absolute():
            return f"{base}@{revision}" if revision else base
        if stated and Path(base).is_dir():
            return base
        raise ModelError(f"{self.name} is an adapter whose base {stated!r} is not here; name it with --base")


def _overlaid(base: dict[str, Path], adapter: dict[str, Path]) -> dict[str, Path]:
    # Files of two tokenizers must not mix, so one that was saved with the adapter replaces the base's whole.
    if "tokenizer.json" in adapter:
        base = {name: path for name, path in base.items() if not TOKENIZER_FILES.fullmatch(name)}
    return base | adapter


def _stamp(path: Path) -> str:
    # The change time is there because `cp -p` and rsync put the old modification time back.
    status = path.stat()
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _digest(path: Path, progress: Progress) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            progress.advance(len(chunk))
    return digest.hexdigest()
