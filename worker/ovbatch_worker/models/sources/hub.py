"""Downloads a model from Hugging Face, and says in plain words why when it cannot."""

import io
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import model_files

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


def download(name: str, progress: Progress, *, with_code: bool) -> Path:
    """The folder, in Hugging Face's own cache, that holds the model `id` or `id@revision`."""
    repository, _, requested = name.partition("@")
    revision = requested or None
    try:
        listing = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    except errors.HFValidationError:
        raise ModelError(f"{name} is neither a folder nor a Hugging Face id such as owner/name") from None
    except _FAILURES as error:
        try:
            return Path(
                snapshot_download(
                    repository, revision=revision, allow_patterns=_REQUIRED_OFFLINE, local_files_only=True
                )
            )
        except errors.LocalEntryNotFoundError:
            raise _download_error(name, error) from None

    def fetch(path: str) -> Path:
        return Path(hf_hub_download(repository, path, revision=revision, tqdm_class=_bar(progress)))

    sizes = {file.rfilename: file.size or 0 for file in listing.siblings or []}
    try:
        paths = list(model_files(sizes, fetch, with_code=with_code).values())
        if not paths:
            raise ModelError(f"{repository} holds no model in safetensors, PyTorch or OpenVINO form; use another")
        progress.begin("fetching", sum(sizes[path] for path in paths))
        folder = snapshot_download(repository, revision=revision, allow_patterns=paths, tqdm_class=_bar(progress))
    except _FAILURES as error:
        raise _download_error(name, error) from None
    # When the connection drops, the library returns whatever an earlier attempt left.
    if not all(Path(folder, path).exists() for path in paths):
        raise ModelError(f"the download of {name} broke off; check the connection and try again")
    return Path(folder)


def _bar(progress: Progress) -> type[tqdm]:
    """The library's progress bar, made to draw nothing and to pass its byte counts on."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            # A second bar counts the same bytes as they cross the network.
            self._counts_bytes = options.get("unit") == "B" and not str(options.get("name")).endswith(".transfer")
            super().__init__(*arguments, **options | {"file": io.StringIO()})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes:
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
