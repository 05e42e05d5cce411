"""The table of the kinds of row: the fields that each is made of, its parser, its result columns and its grader."""

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass

from ovbatch_core.domain.jobs import Job, JobOptions
from ovbatch_core.domain.requests import DecisionRequest, Prompt, Request, RerankRequest, ScoreRequest, TextRequest
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.protocol import sampling
from ovbatch_core.protocol.choices import split_choices, with_space
from ovbatch_core.protocol.fields import parse_prompt, parse_prompt_list, parse_text, parse_texts, quote_value
from ovbatch_core.protocol.grading.graders import (
    AnswerGrader,
    ChoicesGrader,
    Grader,
    LabelGrader,
    MultiLabelGrader,
    PerplexityGrader,
)
from ovbatch_core.protocol.grading.ranking import RankingGrader
from ovbatch_core.protocol.kinds import columns
from ovbatch_core.protocol.kinds.columns import ResultColumns
from ovbatch_core.protocol.messages import SHAREGPT
from ovbatch_core.protocol.tools import TOOLS

EXPECTED = '"prompt", "messages", "text", "context" with "continuation" or "choices", or "query" with "documents"'


@dataclass(frozen=True, kw_only=True)
class RowKind:
    texts: tuple[str, ...] = ()  # its input fields that a table's cell gives as text
    structures: tuple[str, ...] = ()  # and those that it gives as JSON
    options: Collection[str] = ()  # further fields that it reads, and that are also carried into the results
    parse: Callable[[Fields, JobOptions], Request] | None = None  # None for a kind that only an endpoint makes
    columns: Callable[[Job], ResultColumns]
    grader: Callable[[JobOptions], Grader] = Grader
    generates: bool = False  # its answer is a text that the model writes

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.texts + self.structures


def _parse_prompt_row(fields: Fields, job: JobOptions) -> Request:
    _refuse_both(fields, "prompt", "messages")
    return sampling.parse_completion((parse_prompt("prompt", fields["prompt"]),), fields, job, "plain")


def _parse_chat_row(fields: Fields, job: JobOptions) -> Request:
    (name,) = input_fields("messages", fields)
    return sampling.parse_chat(name, fields, job, "plain")


def _parse_continuation_row(fields: Fields, job: JobOptions) -> Request:
    _refuse_both(fields, "continuation", "choices")
    continuations = (parse_prompt("continuation", fields["continuation"]),)
    return ScoreRequest(_parse_context(fields, continuations), continuations)


def _parse_choices_row(fields: Fields, job: JobOptions) -> Request:
    listed = fields["choices"] if job.choices_column is None else split_choices(fields["choices"])[0]
    choices = parse_prompt_list("choices", listed)
    context = _parse_context(fields, choices)
    if job.choices_column is not None and isinstance(context, str):
        choices = tuple(with_space(context, str(choice)) for choice in choices)
    return ScoreRequest(context, choices)


def _parse_context(fields: Fields, continuations: tuple[Prompt, ...]) -> Prompt:
    context = "" if fields["context"] == "" else parse_prompt("context", fields["context"])
    if any(type(continuation) is not type(context) for continuation in continuations):
        message = "the context and its continuations must be all text or all lists of token ids"
        raise RowError(ErrorCode.INVALID_VALUE, message)
    return context


def _parse_text_row(fields: Fields, job: JobOptions) -> Request:
    text, name = parse_text("text", fields["text"]), job.text_column or "text"
    if job.questions:
        return DecisionRequest(text, job.questions, job.system, name)
    return TextRequest(text, (job.defaults | job.overrides).get("dimensions"), name)


def _text_grader(job: JobOptions) -> Grader:
    if job.classifier and job.classifier.is_multi_label:
        return MultiLabelGrader(job)
    return LabelGrader(job) if job.label_questions else PerplexityGrader(job)


def _parse_pair_row(fields: Fields, job: JobOptions) -> Request:
    query = parse_text("query", fields["query"])
    if kind_of(fields) == "document":
        _refuse_both(fields, "document", "documents")
        documents: tuple[str, ...] = (parse_text("document", fields["document"]),)
    else:
        documents = parse_texts("documents", fields["documents"])
    instruction = job.overrides.get("instruction") or fields.get("instruction") or job.defaults.get("instruction")
    return RerankRequest((query,), documents, parse_text("instruction", instruction) if instruction else None)


# A kind is named after the field that tells it, and jobs store that name. A row is of the first kind that it fits,
# so beside another kind's input, "text" is only a column.
KINDS = {
    "prompt": RowKind(
        texts=("prompt",),
        options=sampling.OPTIONS,
        parse=_parse_prompt_row,
        columns=columns.CompletionColumns,
        grader=AnswerGrader,
        generates=True,
    ),
    "messages": RowKind(
        structures=("messages",),
        options=sampling.OPTIONS | sampling.EXACT_OPTIONS,
        parse=_parse_chat_row,
        columns=columns.ChatColumns,
        grader=AnswerGrader,
        generates=True,
    ),
    "continuation": RowKind(
        texts=("context", "continuation"), parse=_parse_continuation_row, columns=columns.ContinuationColumns
    ),
    "choices": RowKind(
        texts=("context",),
        structures=("choices",),
        options={"gold"},
        parse=_parse_choices_row,
        columns=columns.ChoicesColumns,
        grader=ChoicesGrader,
    ),
    "text": RowKind(texts=("text",), parse=_parse_text_row, columns=columns.text_columns, grader=_text_grader),
    "input": RowKind(columns=columns.InputsColumns),
    "questions": RowKind(columns=columns.ResponseColumns),
    "document": RowKind(
        texts=("query", "document"), options={"instruction"}, parse=_parse_pair_row, columns=columns.ScoreColumns
    ),
    "documents": RowKind(
        texts=("query",),
        structures=("documents",),
        options={"instruction"},
        parse=_parse_pair_row,
        columns=columns.RankingColumns,
        grader=RankingGrader,
    ),
    "queries": RowKind(columns=columns.RankingColumns),
    "classify": RowKind(columns=columns.ResponseColumns),
    "responses": RowKind(columns=columns.ChatColumns, grader=AnswerGrader, generates=True),
    TOOLS: RowKind(columns=columns.ToolColumns, generates=True),
}
# Many files have these columns beside their input, so they count only in a row that has no other.
PAIR_INPUTS = {name: frozenset(KINDS[name].inputs) for name in ("document", "documents")}
PLAIN_INPUTS = {name: frozenset(kind.inputs) for name, kind in KINDS.items() if kind.inputs and name not in PAIR_INPUTS}


def kind_of(fields: Fields) -> str | None:
    # Beside any other kind, ShareGPT's column is only data.
    kind = _kind_among(PLAIN_INPUTS, fields) or ("messages" if SHAREGPT in fields else None)
    return kind or (None if isinstance(fields.get("body"), dict) else _kind_among(PAIR_INPUTS, fields))


def _kind_among(kinds: Mapping[str, frozenset[str]], fields: Fields) -> str | None:
    """A table that mixes kinds has nulls in the other kinds' columns, so a filled field outranks a null one."""
    first = None
    for name, inputs in kinds.items():
        if name in fields and fields.keys() >= inputs:
            if fields[name] is not None:
                return name
            first = first or name
    return first


def input_fields(kind: str | None, names: Container[str]) -> Collection[str]:
    """Those of a row's fields that its input is made of."""
    if kind == "messages" and kind not in names:
        return (SHAREGPT,)
    return KINDS[kind].inputs if kind else ()


def parse_row(fields: Fields, job: JobOptions) -> Request:
    if (kind := kind_of(fields)) and (parse := KINDS[kind].parse):
        return parse(fields, job)
    raise RowError(ErrorCode.INVALID_ROW, f"the row has the fields {quote_value(list(fields))} and needs {EXPECTED}")


def _refuse_both(fields: Fields, one: str, other: str) -> None:
    if fields.get(other) is not None:
        raise RowError(ErrorCode.INVALID_ROW, f'the row has both "{one}" and "{other}"; keep one of them')
