"""A map that lives in a temporary file, for what ingest must remember of any number of rows."""

import sqlite3
import weakref
from collections.abc import Iterator

from ovbatch_core.errors import UnavailableError


class DiskMap:
    """It holds a few megabytes in memory, and its file goes with it, even when the process is killed."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("PRAGMA cache_size = -8192")
        self._database.execute("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB)")

    def add(self, key: bytes, value: bytes = b"") -> bool:
        """Returns whether the key is new. One that is not keeps its value."""
        try:
            return self._database.execute("INSERT OR IGNORE INTO entries VALUES (?, ?)", (key, value)).rowcount == 1
        except sqlite3.OperationalError as error:
            raise UnavailableError(
                f"cannot write a temporary file: {error}; set TMPDIR to a folder with room"
            ) from None

    def __iter__(self) -> Iterator[bytes]:
        return (key for (key,) in self._database.execute("SELECT key FROM entries"))

    def get(self, key: bytes) -> bytes | None:
        found = self._database.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return found[0] if found else None
