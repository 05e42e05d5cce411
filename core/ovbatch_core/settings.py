"""Settings from the environment, with defaults that need no server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from ovbatch_core.constants import DraftPrecision
from ovbatch_core.errors import UsageError

_PREFIX = "OVBATCH_"


class Settings(BaseSettings):
    """Each field is read from the variable OVBATCH_<NAME>."""

    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, frozen=True)

    home: Path = Field(
        default_factory=lambda: platformdirs.user_data_path("ovbatch"),
        description="The folder that holds the database and the storage, unless their own settings move them.",
    )
    model_cache: Path = Field(
        default_factory=lambda: platformdirs.user_cache_path("ovbatch") / "models",
        description="The folder of prepared models.",
    )
    database_url: str | None = Field(
        default=None, repr=False, description="A postgresql:// or sqlite:/// URL. By default, SQLite in the home."
    )
    broker_url: str | None = Field(
        default=None, repr=False, description="A redis:// URL. With it, jobs go to the cluster's workers."
    )
    storage_url: str | None = Field(
        default=None,
        repr=False,
        description="A folder or an s3:// URL for inputs and results. By default, in the home.",
    )
    lease_seconds: float = Field(
        default=30, ge=1, description="How long the shards of a worker that has gone silent stay its own."
    )
    hang_seconds: float = Field(
        default=300, ge=1, description="How long one engine step may take before the engine counts as hung."
    )
    draft_precision: DraftPrecision | None = Field(
        default=None,
        description="What a worker drafts in for `--precision auto`: half or int8. By default, its device decides.",
    )
    url: str | None = Field(
        default=None, repr=False, description="Where `ovbatch serve` listens. With it, the job commands go through it."
    )
    api_key: SecretStr | None = Field(default=None, description="The key that the server demands and clients send.")
    max_upload_mb: int = Field(default=10_000, ge=1, description="The largest file that the server takes.")
    max_body_mb: int = Field(default=32, ge=1, description="The largest other request that the server takes.")
    max_waiting_requests: int = Field(
        default=512, ge=1, description="How many direct requests one server lets wait for an answer."
    )
    expire_batches: bool = Field(
        default=False, description="Whether the server stops a new batch at the end of its completion_window."
    )
    retention_days: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="After how long the server deletes uploads, and jobs that have ended. By default, never.",
    )
    client_timeout_seconds: float = Field(
        default=60, ge=1, le=86_400, description="How long the server waits for a client that has stalled."
    )
    min_free_mb: int = Field(default=500, ge=0, description="The disk space that uploads must leave free.")
    access_log: bool = Field(default=False, description="Whether the server logs a line for each request.")
    webhook_url: str | None = Field(
        default=None, repr=False, description="Where the server posts an event when a batch ends."
    )
    webhook_secret: SecretStr | None = Field(default=None, description="The secret that signs those events.")

    @property
    def own_database_url(self) -> str:
        return self.database_url or f"sqlite:///{self.home / 'ovbatch.db'}"

    @field_validator("home", "model_cache")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return folder.expanduser().absolute()


def read_settings() -> Settings:
    """The settings in the environment, or an error that names the variable at fault."""
    try:
        return Settings()
    except ValidationError as error:
        fault = error.errors()[0]
        variable = f"{_PREFIX}{fault['loc'][0]}".upper()
        raise UsageError(f"{variable} is {fault['input']!r}: {fault['msg'].lower()}") from None


@contextmanager
def refusing_bad_http_variables() -> Iterator[None]:
    """Around the making of an httpx client, which reads the environment. Its own errors may quote a password."""
    from urllib.request import getproxies

    import httpx

    try:
        yield
        for scheme, proxy in getproxies().items():
            if scheme in ("http", "https", "all"):
                _ = urlsplit(proxy if "://" in proxy else f"//{proxy}").port  # httpx leaves its range to the socket
    except OSError as error:
        raise UsageError(f"cannot read the certificates in SSL_CERT_FILE: {error.strerror}") from None
    except (ValueError, ImportError, httpx.InvalidURL):
        variables = "HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY"
        raise UsageError(f"cannot use {variables}; name a proxy as http://HOST:PORT, or unset it") from None
