"""What a runner shows its supervisor, through a few bytes of shared memory.

An engine step holds the GIL and can hang or crash, so only another process can watch it, and it can
learn nothing from the runner after the fact.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path


class Phase(IntEnum):
    IDLE = 0  # it holds no work, and may wait for any length of time
    SYNCING = 1  # in the database or the storage
    LOADING = 2  # a large model takes minutes
    COMPUTING = 3  # on users' rows: only a death in this phase can be a row's fault


class _Fields(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_int64),  # 0 until a runner attaches, and again once its death has been dealt with
        ("phase", ctypes.c_int64),
        ("beats", ctypes.c_uint64),
        ("commits", ctypes.c_uint64),
        ("stop_wanted", ctypes.c_bool),
        ("has_given_up", ctypes.c_bool),  # `problem` is one that a new runner would have too
        ("unrecorded_rows", ctypes.c_int64),
        ("unrecorded_tokens", ctypes.c_int64),
        ("job_id", ctypes.c_char * 64),  # the only job to work on, if there is one
        ("problem", ctypes.c_char * 2000),
    )


class RunnerState:
    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(ctypes.sizeof(_Fields))
            self.shared = _Fields.from_buffer(mmap.mmap(file.fileno(), 0))

    @property
    def problem(self) -> str | None:
        """Why the runner cannot work at present."""
        return self.shared.problem.decode(errors="ignore") or None

    @problem.setter
    def problem(self, text: str | None) -> None:
        self.shared.problem = (text or "").encode(errors="replace")[: _Fields.problem.size]

    @property
    def job_id(self) -> str | None:
        return self.shared.job_id.decode() or None

    @job_id.setter
    def job_id(self, job_id: str | None) -> None:
        self.shared.job_id = (job_id or "").encode()

    def attach(self) -> None:
        """Makes this process the runner, once the supervisor has dealt with what an earlier one held."""
        while self.shared.pid:
            time.sleep(0.05)
        self.shared.pid = os.getpid()

    def beat(self) -> None:
        self.shared.beats += 1

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        """An exception leaves the phase as it is, to show where the runner died."""
        outer, self.shared.phase = self.shared.phase, phase
        yield
        self.shared.phase = outer
