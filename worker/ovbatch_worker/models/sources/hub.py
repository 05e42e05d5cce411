"""Downloads a model from Hugging Face, and says in plain words why when it cannot."""

import io
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import httpx
from huggingface_hub import (
    HfApi,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import WEIGHT_FILES, check_gguf_choice, has_weights, link_file, model_files

# A GGUF file starts with its settings and its vocabulary, which for the largest take about half of this.
_GGUF_HEADER_BYTES = 32 << 20
_TIMEOUT_SECONDS = 30
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
# Offline, the library refuses a snapshot that lacks any requested file, and only some files are ever downloaded.
# So it is asked for just those whose absence would go unnoticed later.
_REQUIRED_OFFLINE = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
]
_FAILURES = (httpx.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


class _Repository:
    """The name `id[@revision][:file]`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._versioned, _, self.file = name.partition(":")
        self.id, _, revision = self._versioned.partition("@")
        self.revision = revision or None

    def list_files(self, *, with_code: bool) -> dict[str, int] | Path:
        """The size of each of the model's files or, where the hub does not answer, what an earlier download left."""
        try:
            info = HfApi().model_info(self.id, revision=self.revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        except errors.HFValidationError:
            raise ModelError(f"{self.name} is neither a folder nor a Hugging Face id such as owner/name") from None
        except _FAILURES as error:
            try:
                if self.file:
                    return self.fetch(self.file, local_files_only=True)
                return self.fetch_all(_REQUIRED_OFFLINE, local_files_only=True)
            except errors.LocalEntryNotFoundError:
                raise _download_error(self._versioned, error) from None
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        if self.file:
            check_gguf_choice(self._versioned, sizes, ":", self.file)
            return {self.file: sizes[self.file]}
        files = model_files(sizes, self.fetch, with_code=with_code)
        if not has_weights(files):
            check_gguf_choice(self._versioned, sizes, ":")
            raise ModelError(f"{self.id} holds no model in safetensors, PyTorch, OpenVINO or GGUF form; use another")
        return {path: sizes[path] for path in files.values()}

    def fetch(self, path: str, **options: Any) -> Path:
        options = {"tqdm_class": _bar(None), **options}
        return Path(str(hf_hub_download(self.id, path, revision=self.revision, **options)))

    def fetch_all(self, paths: list[str], **options: Any) -> Path:
        options = {"revision": self.revision, **options}
        return Path(str(snapshot_download(self.id, allow_patterns=paths, **options)))

    def size_of(self, path: str) -> int:
        """For a mirror whose listing has no sizes."""
        return get_hf_file_metadata(hf_hub_url(self.id, path, revision=self.revision)).size or 0

    def copy_header(self, target: Path) -> None:
        url = hf_hub_url(self.id, self.file, revision=self.revision)
        headers = build_hf_headers(headers={"Range": f"bytes=0-{_GGUF_HEADER_BYTES - 1}"})
        request = get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS)
        with request as response, target.open("wb") as file:
            hf_raise_for_status(response)
            file.write(next(response.iter_bytes(_GGUF_HEADER_BYTES), b""))

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise _download_error(self._versioned, error) from None


def download(name: str, progress: Progress, *, with_code: bool) -> Path:
    """The folder or the GGUF file, in Hugging Face's own cache, that `id[@revision][:file]` names."""
    repository = _Repository(name)
    with repository.plain_errors():
        if isinstance(sizes := repository.list_files(with_code=with_code), Path):
            return sizes
        progress.begin("fetching", sum(sizes.values()))
        # A mirror's listing can name a commit that it does not hold, so the commit is that of a file which it gave.
        first = min(sizes, key=sizes.__getitem__)
        commit = repository.fetch(first, tqdm_class=_bar(progress)).parents[first.count("/")].name
        folder = repository.fetch_all(list(sizes), revision=commit, tqdm_class=_bar(progress))
    # When the connection drops, the library returns whatever an earlier attempt left.
    if not all(Path(folder, path).exists() for path in sizes):
        raise ModelError(f"the download of {name} broke off; check the connection and try again")
    return folder / repository.file


@contextmanager
def preview(name: str, *, with_code: bool) -> Iterator[Path]:
    """Like `download`, but each file of weights is a sparse one of its size, with no more in it than GGUF's header."""
    repository = _Repository(name)
    with repository.plain_errors(), TemporaryDirectory() as scratch:
        if isinstance(sizes := repository.list_files(with_code=with_code), Path):
            yield sizes
            return
        for path, size in sizes.items():
            if ".." in PurePosixPath(path).parts or PurePosixPath(path).is_absolute():
                raise ModelError(f"{name} lists a file {path} outside its folder; use another model")
            (target := Path(scratch, path)).parent.mkdir(parents=True, exist_ok=True)
            if not WEIGHT_FILES.fullmatch(target.name):
                link_file(repository.fetch(path), target)
                continue
            target.touch()
            if repository.file:
                repository.copy_header(target)
            _extend(target, size or repository.size_of(path))
        yield Path(scratch, repository.file)


def _extend(path: Path, size: int) -> None:
    if sys.platform == "win32":
        # There `truncate` writes every zero, and mapping only sets the length.
        with path.open("r+b") as file:
            mmap.mmap(file.fileno(), size).close()
    else:
        os.truncate(path, size)


def _bar(progress: Progress | None) -> type[tqdm]:
    """The library's progress bar, made to draw nothing and to pass its byte counts on."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            # A second bar counts the same bytes as they cross the network.
            self._counts_bytes = options.get("unit") == "B" and not str(options.get("name")).endswith(".transfer")
            super().__init__(*arguments, **options | {"file": io.StringIO()})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes and progress:
                progress.advance(n or 0)

    return Bar


def _download_error(name: str, error: Exception) -> ModelError:
    match error:
        case errors.GatedRepoError():
            return ModelError(f"{name} is gated; accept its terms on Hugging Face, then {_LOG_IN}")
        case errors.RevisionNotFoundError():
            repository, _, revision = name.partition("@")
            return ModelError(f"{repository} has no revision {revision}; name a branch, a tag or a commit")
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return ModelError(
                f"{name} is not a folder, and Hugging Face has no such model for you; "
                f"check the spelling or, if it is private, {_LOG_IN}"
            )
    is_offline = isinstance(error, errors.OfflineModeIsEnabled)
    cause = "HF_HUB_OFFLINE is set" if is_offline else "Hugging Face cannot be reached"
    return ModelError(f"{name} is not on this machine and {cause}; go online for its first use, or name a folder")
