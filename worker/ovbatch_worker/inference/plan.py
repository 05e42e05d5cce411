"""A request as the tasks that answer it, with the way to make a result of their outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ovbatch_core.domain.requests import Prompt, Request, Tokens
from ovbatch_core.domain.results import Result
from ovbatch_worker.engines.base import Outcome, Task


@dataclass(frozen=True)
class Part:
    """One prompt, continuation or input of a request, and the tasks that answer it."""

    source: Prompt  # as it was sent, but for a chat, which is in its template
    tokens: Tokens  # as the model gets it
    tasks: tuple[Task, ...]
    is_truncated: bool = False
    span: tuple[int, int] | None = None  # where in its text a chunk to embed stands


Answered = Sequence[tuple[Part, Sequence[Outcome]]]
Assembler = Callable[[Answered], Result]


@dataclass(frozen=True)
class Plan:
    request: Request
    parts: tuple[Part, ...]
    assembler: Assembler

    @property
    def tasks(self) -> list[Task]:
        return [task for part in self.parts for task in part.tasks]

    def urgent(self) -> "Plan":
        """The same plan, to go before all others."""
        return self.with_tasks(is_urgent=True)

    def with_tasks(self, **changes: Any) -> "Plan":
        parts = (replace(part, tasks=tuple(replace(task, **changes) for task in part.tasks)) for part in self.parts)
        return replace(self, parts=tuple(parts))
