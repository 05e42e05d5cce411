"""Downloads a model from Hugging Face, and says in plain words why when it cannot."""

import io
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.layout import model_files
from ovbatch_worker.models.progress import Progress

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def download(name: str, progress: Progress, *, with_code: bool) -> Path:
    """The folder, in Hugging Face's own cache, that holds the model `id` or `id@revision`."""
    repository, _, revision = name.partition("@")
    try:
        return _download(repository, revision or None, progress, with_code)
    except errors.HFValidationError:
        raise ModelError(f"{name} is neither a folder nor a Hugging Face id such as owner/name") from None
    except errors.GatedRepoError:
        raise ModelError(f"{name} is gated; accept its terms on Hugging Face, then {_LOG_IN}") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{repository} has no revision {revision}; name a branch, tag or commit") from None
    except (httpx.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        try:
            return Path(snapshot_download(repository, revision=revision or None, local_files_only=True))
        except errors.LocalEntryNotFoundError:
            raise ModelError(_why_unavailable(name, error)) from None


def _download(repository: str, revision: str | None, progress: Progress, with_code: bool) -> Path:
    class Reporter(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO()})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            progress.advance(n or 0)

    listing = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=30)
    sizes = {file.rfilename: file.size or 0 for file in listing.siblings or []}
    paths = sorted(model_files(sizes, with_code=with_code).values())
    if not paths:
        raise ModelError(f"{repository} holds no model in safetensors, PyTorch or OpenVINO form")
    progress.begin("fetching", sum(sizes[path] for path in paths))
    for path in paths:
        # By commit, so that a push in the meantime cannot mix the files of two versions.
        fetched = hf_hub_download(repository, path, revision=listing.sha, tqdm_class=Reporter)
    return Path(fetched.removesuffix(path))


def _why_unavailable(name: str, error: Exception) -> str:
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"{name} is not a folder, and Hugging Face has no such model for you; "
            f"check the spelling or, if it is private, {_LOG_IN}"
        )
    offline = isinstance(error, errors.OfflineModeIsEnabled)
    cause = "HF_HUB_OFFLINE is set" if offline else "Hugging Face cannot be reached"
    return f"{name} is not on this machine and {cause}; go online for its first use, or name a folder"
