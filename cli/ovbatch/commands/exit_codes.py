"""What the command's exit status means."""

from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ovbatch_core.protocol.openai.batch import Batch


class ExitCode(IntEnum):
    SUCCEEDED = 0
    FAILED = 1  # the job failed or was cancelled, or its table could not be loaded
    USAGE = 2  # wrong usage, or a refused input
    SOME_ROWS_FAILED = 3
    INTERRUPTED = 130

    @classmethod
    def of(cls, batch: "Batch") -> "ExitCode":
        if batch.status != "completed" or batch.errors:
            return cls.FAILED
        return cls.SOME_ROWS_FAILED if batch.request_counts.failed else cls.SUCCEEDED
