"""The two shapes of row, OpenAI's batch line and the plain row: into requests, and back from results."""

from dataclasses import dataclass
from typing import Any

Fields = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """One row of a job's input, as the user gave it."""

    number: int  # from 0, as in the results
    line: int  # from 1, as in the user's file
    fields: Fields
