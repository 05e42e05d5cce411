"""The state that a runner shares with its supervisor, in a small memory-mapped file.

An engine step holds the GIL and can hang or crash. So only another process can watch it, and what that process needs
to know after a crash must be written before it.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple


class Phase(IntEnum):
    IDLE = 0  # it holds no work, and may wait for any length of time
    SYNCING = 1  # in the database or the storage
    LOADING = 2  # a large model takes minutes
    COMPUTING = 3  # on users' rows: only a death in this phase can be a row's fault


class Progress(NamedTuple):
    commits: int
    uncommitted_rows: int  # finished, but not yet in the database
    uncommitted_tokens: int


class _Fields(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_int64),
        ("phase", ctypes.c_int64),
        ("beats", ctypes.c_uint64),
        ("commits", ctypes.c_uint64),
        ("uncommitted_rows", ctypes.c_int64),
        ("uncommitted_tokens", ctypes.c_int64),
        ("is_stop_requested", ctypes.c_bool),
        ("has_given_up", ctypes.c_bool),
        ("job_id", ctypes.c_char * 64),
        ("problem", ctypes.c_char * 2000),
    )


class RunnerState:
    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(ctypes.sizeof(_Fields))
            self._fields = _Fields.from_buffer(mmap.mmap(file.fileno(), 0))

    @property
    def pid(self) -> int:
        """0 while no runner is attached."""
        return int(self._fields.pid)

    def attach(self) -> None:
        """Makes this process the runner, once the supervisor has released what the previous one held."""
        while self.pid:
            time.sleep(0.05)
        self._fields.pid = os.getpid()

    def detach(self) -> None:
        """Forgets a runner that has died, so that the next one can attach."""
        self.phase = Phase.IDLE
        self.report_uncommitted(0, 0)
        self._fields.pid = 0

    @property
    def phase(self) -> Phase:
        return Phase(self._fields.phase)

    @phase.setter
    def phase(self, phase: Phase) -> None:
        self._fields.phase = phase

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """An exception leaves the phase as it is, to show where the runner died."""
        outer, self.phase = self.phase, phase
        yield
        self.phase = outer

    @property
    def beats(self) -> int:
        return int(self._fields.beats)

    def beat(self) -> None:
        """Shows the supervisor that the runner does not hang."""
        self._fields.beats += 1

    @property
    def progress(self) -> Progress:
        return Progress(self._fields.commits, self._fields.uncommitted_rows, self._fields.uncommitted_tokens)

    def count_commit(self) -> None:
        self._fields.commits += 1

    def report_uncommitted(self, rows: int, tokens: int) -> None:
        self._fields.uncommitted_rows, self._fields.uncommitted_tokens = rows, tokens

    @property
    def is_stop_requested(self) -> bool:
        return bool(self._fields.is_stop_requested)

    def request_stop(self) -> None:
        self._fields.is_stop_requested = True

    @property
    def has_given_up(self) -> bool:
        return bool(self._fields.has_given_up)

    def give_up(self, problem: str) -> None:
        """Stops the worker, for a problem that a new runner would have too."""
        self.problem = problem
        self._fields.has_given_up = True

    @property
    def problem(self) -> str | None:
        """Why the runner cannot work at present."""
        return self._fields.problem.decode(errors="ignore") or None

    @problem.setter
    def problem(self, text: str | None) -> None:
        self._fields.problem = (text or "").encode(errors="replace")[: _Fields.problem.size]

    @property
    def job_id(self) -> str | None:
        """The only job to work on, if the worker is limited to one."""
        return self._fields.job_id.decode() or None

    @job_id.setter
    def job_id(self, job_id: str | None) -> None:
        self._fields.job_id = (job_id or "").encode()
