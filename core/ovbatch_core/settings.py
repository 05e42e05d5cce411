"""Settings from the environment, with defaults that need no server."""

from pathlib import Path

import platformdirs
from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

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
