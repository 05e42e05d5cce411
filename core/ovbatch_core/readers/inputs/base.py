"""An input that is open for reading, whatever its source; and the simplest one, a local file."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import UsageError
from ovbatch_core.readers.detect import as_rows, read_file

log = logging.getLogger(__name__)


class Input(ABC):
    file: Path | None = None  # the one local file that holds it, which a server can read for itself

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name = name
        self.options = options

    def records(self, warn: Warn = log.warning, *, raw: bool = False) -> Iterator[Record]:
        """From the first row, at each call. With `raw`, the columns stay as the input has them."""
        return as_rows(self.read(warn), self.options, self.name, warn, raw=raw)

    @abstractmethod
    def read(self, warn: Warn) -> Iterator[Record]:
        """Either no record has typed columns, or all have the same. Raises UsageError if it cannot go on."""


class LocalFile(Input):
    file: Path

    def __init__(self, name: str, options: ReadOptions, file: Path) -> None:
        super().__init__(name, options)
        self.file = file

    def read(self, warn: Warn) -> Iterator[Record]:
        if self.options.query is not None or self.options.file_column is not None:
            raise UsageError("--query and --file-column do not apply to an upload")
        yield from read_file(self.file, self.name, self.options, warn)
