"""Finds the files that a model's name stands for, and hashes them into its fingerprint."""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.prepared import GRAPH_FILE
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import ADAPTER_CONFIG, TOKENIZER_FILES, has_weights, model_files, read_json

_CHUNK_BYTES = 1 << 22
# The folder itself, Model Server's numbered versions, and sentence-transformers modules.
_SEARCHED = ("*", "[0-9]*/*", "[0-9]*/*/*", "*/config.json", "*/model.safetensors")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")


def full_name(name: str) -> str:
    """A folder's absolute path, or a Hugging Face id as it is."""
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
        self.can_change = False
        files = self._files_of(self.name, progress, with_code)
        if ADAPTER_CONFIG in files and GRAPH_FILE not in files:
            files = _overlaid(self._files_of(self._base_of(files), progress, with_code), files)
        elif self.base:
            raise ModelError(f"{self.name} is not an adapter, so it has no base; leave out --base")
        if "config.json" not in files:
            raise ModelError(f"{self.name} has no config.json; name the folder that save_pretrained wrote")
        return files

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

    def _files_of(self, name: str, progress: Progress, with_code: bool) -> dict[str, Path]:
        if Path(name).is_absolute():
            self.can_change = True
            folder = Path(name)
            if not folder.is_dir():
                raise ModelError(f"{name} is not a folder; name a model's folder or its Hugging Face id")
        elif name in self.downloads and Path(self.downloads[name]).is_dir():
            folder = Path(self.downloads[name])
        else:
            from ovbatch_worker.models.sources.hub import download

            folder = download(name, progress, with_code=with_code)
            self.downloads[name] = str(folder)
        paths = [path.relative_to(folder).as_posix() for pattern in _SEARCHED for path in folder.glob(pattern)]
        names = model_files(paths, folder.joinpath, with_code=with_code)
        if not has_weights(names):
            raise ModelError(
                f"{name} holds no weights; it needs model.safetensors, pytorch_model.bin, "
                "adapter_model.safetensors or openvino_model.xml"
            )
        return {standard: folder / path for standard, path in names.items()}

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
