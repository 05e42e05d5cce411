"""Shows on standard error how a model's preparation is going: a bar on a terminal, plain lines elsewhere."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress as Bar


class Progress:
    """Silent, and free of slow imports, until the first stage begins."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._bar: Bar | None = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def begin(self, stage: str, total_bytes: int | None = None) -> None:
        if not sys.stderr.isatty():
            size = f" ({total_bytes / 1e6:,.0f} MB)" if total_bytes and total_bytes >= 1e6 else ""
            self.note(stage + size)
            return
        self._bar = self._bar or _started_bar()
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._bar.add_task(f"Preparing {self._model}: {stage}", total=total_bytes)

    def note(self, remark: str) -> None:
        """Unlike a stage, this stays on the screen."""
        print(f"Preparing {self._model}: {remark}", file=sys.stderr, flush=True)

    def advance(self, byte_count: float) -> None:
        if self._bar:
            self._bar.advance(self._bar.task_ids[0], byte_count)


def _started_bar() -> "Bar":
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.start()
    return bar
