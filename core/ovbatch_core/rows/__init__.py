"""The two shapes of row, OpenAI's batch line and the plain row: into requests, and back from results."""

from dataclasses import dataclass
from typing import Any

from ovbatch_core.results import Result

Fields = dict[str, Any]


@dataclass(frozen=True)
class Earlier:
    """What an earlier job answered to the same request. It stands if the worker has the same model."""

    fingerprint: str
    result: Result


@dataclass(frozen=True)
class Row:
    """One row of a job's input, as the user gave it."""

    number: int  # from 0, as in the results
    line: int  # from 1, as in the user's file
    fields: Fields
    earlier: Earlier | None = None
