"""The location of an input or an output: a path, or an s3:// URL."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from ovbatch_core.errors import UsageError

HUB = "hf://"

_URL = re.compile(r"([\w+]+)://")
_ALL_BUT_KEY = re.compile(r"^s3://([^/]*:[^@]*@)?|\?.*")


@dataclass(frozen=True)
class S3Object:
    """An object, or the folder of objects under a key."""

    url: str

    def __str__(self) -> str:
        """Without any password."""
        return f"s3://{self.key}"

    @property
    def key(self) -> PurePosixPath:
        """With the bucket as its first part."""
        return PurePosixPath(unquote(_ALL_BUT_KEY.sub("", self.url)))

    @property
    def name(self) -> str:
        return self.key.name

    def file_system(self) -> fs.FileSystem:
        url = quote(self.url, safe="%/:?@&=+[]")  # Arrow refuses spaces and letters outside ASCII
        try:
            return fs.FileSystem.from_uri(url)[0]
        except (OSError, pa.ArrowException) as error:
            raise UsageError(f"cannot open {self}: {str(error).replace(url, 'the URL')}") from None


Location = Path | S3Object


def locate(named: Path | str) -> Location | None:
    """None is standard input or output."""
    text = str(named)
    if not (scheme := scheme_of(text)):
        return None if text == "-" else Path(text)
    if scheme != "s3":
        raise UsageError(f"{scheme}:// is not supported; give a path or an s3:// URL")
    return S3Object(text)


def scheme_of(text: str) -> str | None:
    return url[1] if (url := _URL.match(text)) else None


def has_wildcard(path: str) -> bool:
    return any(character in path for character in "*?[")
