"""The report of `ovbatch check`: it validates rows and counts their tokens, with no job and no engine."""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain, repeat

from ovbatch.connections.submission import Submission
from ovbatch.diagnostics.model import model_lines, model_report
from ovbatch.terminal.tables import indented
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.rows import GOLD, GROUP, Record
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.jobs.validation import RowValidator
from ovbatch_core.json_codec import as_text
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.kinds import KINDS
from ovbatch_core.protocol.sampling import OPTIONS
from ovbatch_core.settings import read_settings
from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.engines.genai.support import check_supported
from ovbatch_worker.inference.planner import Planner
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.overview import Overview
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Tokenizer

_ERRORS_SHOWN = 20
_EXAMPLE_CHARACTERS = 300


class TokenCount:
    """Plans each request as a worker would, so its figures are the job's."""

    def __init__(self, submission: Submission, model: PreparedModel) -> None:
        self.model = model
        self._planner = Planner(self.model, Tokenizer(self.model), submission.new_job().options)
        self._prompts: list[str] = []
        self.prompt_tokens = self.most_generated = self.longest = self.truncated = self.chunks = 0

    def add(self, request: Request) -> None:
        plan = self._planner.plan(request, "")
        tasks = [task for task in plan.tasks if isinstance(task, LanguageTask)]
        for task in tasks:
            check_supported(self.model, task)
        if request.has_composed_prompt and not self._prompts:
            self._prompts = list(dict.fromkeys(str(part.source) for part in plan.parts))
        lengths = [len(part.tokens) for part in plan.parts]
        self.prompt_tokens += sum(lengths)
        self.longest = max(self.longest, *lengths)
        self.truncated += any(part.is_truncated for part in plan.parts)
        self.chunks += sum(part.span is not None for part in plan.parts)
        self.most_generated += sum(task.sampling.max_tokens for task in tasks if task.sampling)

    def report_lines(self) -> Iterator[tuple[str, str]]:
        for prompt in self._prompts:
            yield from zip(chain(["prompt"], repeat("")), f"{prompt} ___".splitlines(), strict=False)
        generated = f", at most {self.most_generated:,} out" if self.most_generated else ""
        yield "tokens", f"{self.prompt_tokens:,} in{generated}"
        yield "longest", f"{self.longest:,} tokens; the model takes {self.model.max_length:,}"
        if self.chunks:
            yield "chunks", f"{self.chunks:,}"
        if self.truncated:
            remedy = "; --chunk embeds all of a text" if self.model.kind == "embedding" else ""
            yield "truncated", f"{self.truncated:,} rows will be cut to fit{remedy}"
        yield from model_lines(Overview.of(self.model))


class InputCheck:
    def __init__(self, submission: Submission, model: PreparedModel | None) -> None:
        self.validator = RowValidator(submission.model, submission.options)
        self._name = submission.name
        self._tokens = TokenCount(submission, model) if model else None
        self._kinds: Counter[str] = Counter()
        self._carried: dict[str, None] = {}
        self._example: Record | None = None

    def add(self, record: Record) -> None:
        request = self.validator.validate(record)
        if isinstance(request, RowError):
            return
        try:
            if self._tokens:
                self._tokens.add(request)
        except RowError as error:
            self.validator.count_failure(record, error)
        else:
            self._example = self._example or record
            self._kinds[shapes.kind_of(self.validator.shape, record.fields) or ""] += 1
            self._carried |= dict.fromkeys(shapes.other_columns(self.validator.shape, record.fields))

    def report(self) -> str:
        validator = self.validator
        lines = [
            f"{self._name}: {self._kinds.total():,} of {validator.total:,} rows can run",
            indented(self._report_lines()),
            *validator.warnings(_ERRORS_SHOWN),
        ]
        return "\n".join(filter(None, lines))

    def _report_lines(self) -> Iterator[tuple[str, str]]:
        if self._example:
            yield "rows", ", ".join(f'{count:,} with "{kind}"' for kind, count in self._kinds.most_common())
            fields = self._example.fields
            carried = shapes.other_columns(self.validator.shape, fields)
            text = as_text({name: value for name, value in fields.items() if name not in (*carried, GOLD, GROUP)})
            yield self._example.place, text[:_EXAMPLE_CHARACTERS] + "..." * (len(text) > _EXAMPLE_CHARACTERS)
        generates = self.validator.shape == "plain" and any(KINDS[kind].generates for kind in self._kinds)
        if options := [name for name in self._carried if generates and name in OPTIONS]:
            yield "options", ", ".join(options)
        if others := [name for name in self._carried if name not in options]:
            yield "carried", ", ".join(others)
        if self.validator.failures:
            yield "failures", ", ".join(f"{count:,} {code}" for code, count in self.validator.failures.most_common())
        yield from self._tokens.report_lines() if self._tokens else [("tokens", "not counted; pass --model")]


def check_rows(submission: Submission, *, base: str | None = None, trust_remote_code: bool = False) -> InputCheck:
    with submission.open() as source:
        name, cache = submission.model, read_settings().model_cache

        def announce(overview: Overview) -> None:
            print(model_report(str(name), overview), file=sys.stderr)

        model = (
            prepare(name, cache, base=base, trust_remote_code=trust_remote_code, announce=announce) if name else None
        )
        checked = InputCheck(submission, model)
        for record in source.records():
            checked.add(record)
    checked.validator.final_shape(submission.name, tuple(ErrorCode) if submission.strict else ())
    return checked
