"""A job's progress in a Jupyter cell. rich's own bar would need ipywidgets there."""

import html
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import Progress as Bar

from ovbatch.connections.base import JobProgress
from ovbatch.terminal.progress import Display, progress_display

_REFRESH_SECONDS = 0.25


class _CellDisplay(Display):
    def __init__(self, output: Any) -> None:
        self._state = Bar(disable=True)
        super().__init__(self._state)
        self._output = output
        self._shown_at = -float("inf")

    def update(self, progress: JobProgress) -> None:
        super().update(progress)
        if progress.batch.status.is_final or time.monotonic() - self._shown_at >= _REFRESH_SECONDS:
            task, self._shown_at = self._state.tasks[0], time.monotonic()
            bar = f'<progress value="{task.completed}" max="{task.total}"></progress> {html.escape(task.description)}'
            self._output.update({"text/html": bar, "text/plain": task.description}, raw=True)


@contextmanager
def cell_or_terminal_display() -> Iterator[Display]:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        yield _CellDisplay(ipython.display.display({"text/plain": ""}, raw=True, display_id=True))
    else:
        with progress_display() as display:
            yield display
