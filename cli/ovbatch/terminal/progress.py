"""A job's progress on standard error: a bar in a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from ovbatch.connections.base import JobProgress
from ovbatch_core.protocol.openai.batch import Batch

_LINE_SECONDS = 10


@dataclass(frozen=True)
class Speed:
    """What was done since the display began, which for a resumed job is not all of its work."""

    seconds: float = 0.0
    rows: int = 0
    tokens: int = 0


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


class Display:
    def __init__(self, bar: Bar | None) -> None:
        self.speed = Speed()
        self._bar = bar
        self.batch: Batch | None = None  # the latest
        self._start: Speed | None = None
        self._printed_at = -float("inf")
        self._printed_rows: int | None = None
        self._reason: str | None = None

    def update(self, progress: JobProgress) -> None:
        batch, now = progress.batch, time.monotonic()
        is_another_job, self.batch = self.batch and self.batch.id != batch.id, batch
        total = batch.request_counts.total
        rows = min(batch.finished_rows + progress.uncommitted_rows, total)
        tokens = batch.usage.total_tokens + progress.uncommitted_tokens
        if self._start is None or is_another_job or (batch.waiting_reason and not self.speed.rows):
            self._start = Speed(now, rows, tokens)
        self.speed = Speed(now - self._start.seconds, rows - self._start.rows, tokens - self._start.tokens)
        if batch.waiting_reason and batch.waiting_reason != self._reason:
            print(f"The job waits: {batch.waiting_reason}", file=sys.stderr)
        self._reason = batch.waiting_reason
        text = f"{rows:,} of {total:,} rows read so far" if batch.has_unread_input else self._describe(rows, total)
        is_due = now - self._printed_at >= _LINE_SECONDS and rows != self._printed_rows
        if self._bar:
            task = self._bar.task_ids[0] if self._bar.task_ids else self._bar.add_task(text)
            self._bar.update(task, description=text, completed=rows, total=total)
        elif is_due and not batch.status.is_final and not batch.waiting_reason:
            print(f"{batch.id}: {text}", file=sys.stderr)
            self._printed_at, self._printed_rows = now, rows

    def _describe(self, rows: int, total: int) -> str:
        text, speed = f"{rows:,} of {total:,} rows", self.speed
        if speed.rows <= 0 or speed.seconds <= 0:
            return text
        left = (total - rows) * speed.seconds / speed.rows
        return f"{text}, {speed.tokens / speed.seconds:,.0f} tokens/s, {duration(left)} left"


@contextmanager
def progress_display(*, plain: bool = False) -> Iterator[Display]:
    if plain or not sys.stderr.isatty():
        yield Display(None)
        return
    columns = (BarColumn(bar_width=30), TextColumn("{task.description}"))
    with Bar(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        yield Display(bar)
