"""The state that a runner shares with its supervisor, in a small memory-mapped file.

An engine step holds the GIL and can hang or crash. So only another process can watch it, and what that process needs
to know after a crash must be written before it.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ovbatch_core.domain.jobs import MAX_SHARDS_PER_CLAIM

# Generation needs several claims to fill a batch. The bound limits what a crash costs, and how much one worker takes.
MAX_CLAIMS = 8
_Value = TypeVar("_Value")


class Phase(IntEnum):
    IDLE = 0  # it holds no work, and may wait for any length of time
    SYNCING = 1  # in the database or the storage
    LOADING = 2  # a large model takes minutes
    COMPUTING = 3  # on users' rows: any death in this phase can be a row's fault


class CommitProgress(NamedTuple):
    commits: int
    uncommitted_rows: int  # finished, but not yet in the database
    uncommitted_tokens: int


class Offer(NamedTuple):
    """A message from the queue, passed on to the runner."""

    number: int
    shard: int | None  # None for any


class _Fields(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_int64),
        ("phase", ctypes.c_int64),
        ("beats", ctypes.c_uint64),
        ("commits", ctypes.c_uint64),
        ("uncommitted_rows", ctypes.c_int64),
        ("uncommitted_tokens", ctypes.c_int64),
        ("lease_count", ctypes.c_int64),
        ("tokens_per_second", ctypes.c_double),
        ("busy_rounds", ctypes.c_uint64),
        ("job_notices", ctypes.c_uint64),
        ("lease_notices", ctypes.c_uint64),
        ("request_notices", ctypes.c_uint64),
        ("top_priority", ctypes.c_double),
        ("offered", ctypes.c_int64),
        ("offered_shard", ctypes.c_int64),
        ("answered", ctypes.c_int64),
        ("leased_shards", ctypes.c_int64 * MAX_SHARDS_PER_CLAIM),
        ("open_offers", ctypes.c_int64 * MAX_CLAIMS),
        ("running_shards", ctypes.c_int64 * MAX_CLAIMS),
        ("has_messages", ctypes.c_bool),
        ("wants_message", ctypes.c_bool),
        ("is_stop_requested", ctypes.c_bool),
        ("has_given_up", ctypes.c_bool),
        ("job_id", ctypes.c_char * 64),
        ("problem", ctypes.c_char * 2000),
    )


class _Field(Generic[_Value]):
    """A plain value, which one side writes and the other reads."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, state: "RunnerState", _owner: type) -> _Value:
        value: _Value = getattr(state._fields, self._name)
        return value

    def __set__(self, state: "RunnerState", value: _Value) -> None:
        setattr(state._fields, self._name, value)


class RunnerState:
    # The runner writes these.
    lease_count = _Field[int]()
    tokens_per_second = _Field[float]()
    busy_rounds = _Field[int]()  # of its loop, in which it had work
    wants_message = _Field[bool]()  # it has room for another shard
    # The supervisor writes these.
    has_messages = _Field[bool]()  # without, the runner polls the database
    job_notices = _Field[int]()  # it rises when a job has a shard for this worker
    lease_notices = _Field[int]()  # it rises when the runner should check its leases
    request_notices = _Field[int]()  # it rises when the runner should look for direct requests
    top_priority = _Field[float]()  # of the jobs that waited at the last notice

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(ctypes.sizeof(_Fields))
            self._fields = _Fields.from_buffer(mmap.mmap(file.fileno(), 0))

    def unmap(self) -> None:
        """Goes on with a private copy, since Windows deletes no file that is mapped."""
        self._fields = _Fields.from_buffer_copy(self._fields)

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
        self.lease_count, self.wants_message = 0, False
        self._fields.open_offers[:] = [0] * MAX_CLAIMS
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
    def progress(self) -> CommitProgress:
        return CommitProgress(self._fields.commits, self._fields.uncommitted_rows, self._fields.uncommitted_tokens)

    def count_commit(self) -> None:
        self._fields.commits += 1

    def report_uncommitted(self, rows: int, tokens: int) -> None:
        self._fields.uncommitted_rows, self._fields.uncommitted_tokens = rows, tokens

    @property
    def running_shards(self) -> list[int]:
        """Those that may have rows in the engine. No other lease can be the cause of a crash."""
        return list(filter(None, self._fields.running_shards))

    @running_shards.setter
    def running_shards(self, shard_ids: Sequence[int]) -> None:
        self._fields.running_shards[:] = [*shard_ids, *[0] * (MAX_CLAIMS - len(shard_ids))]

    def offer(self, shard: int | None) -> Offer:
        """One at a time: the next must wait until `answer_to` has given this one's."""
        self._fields.offered_shard = shard or 0
        self._fields.offered += 1
        return Offer(self._fields.offered, shard)

    @property
    def unanswered_offer(self) -> Offer | None:
        if self._fields.offered == self._fields.answered:
            return None
        return Offer(self._fields.offered, self._fields.offered_shard or None)

    def answer(self, offer: Offer, leased_shards: Sequence[int]) -> None:
        """If any were leased, the offer is open until `end`."""
        self.wants_message = False
        self._fields.leased_shards[:] = [*leased_shards, *[0] * (MAX_SHARDS_PER_CLAIM - len(leased_shards))]
        if leased_shards:
            self._fields.open_offers[self._fields.open_offers[:].index(0)] = offer.number
        self._fields.answered = offer.number

    def answer_to(self, offer: Offer) -> list[int] | None:
        return list(filter(None, self._fields.leased_shards)) if self._fields.answered == offer.number else None

    @property
    def offer_changes(self) -> object:
        """It differs whenever an offer has been answered or has ended."""
        return self._fields.answered, bytes(self._fields.open_offers)

    def is_open(self, offer: Offer) -> bool:
        return offer.number in self._fields.open_offers

    def end(self, offer: Offer) -> None:
        self._fields.open_offers[self._fields.open_offers[:].index(offer.number)] = 0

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
