"""The table of the kinds of row: the fields that each is made of, its parser, its result columns and its grader."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ovbatch_core.domain.jobs import Job, JobOptions
from ovbatch_core.domain.questions import Classifier, decide
from ovbatch_core.domain.requests import DecisionRequest, Prompt, Request, RerankRequest, ScoreRequest, TextRequest
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.json_codec import DECODER, escape_surrogates
from ovbatch_core.protocol import sampling, sampling_params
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
from ovbatch_core.protocol.messages import SHAREGPT
from ovbatch_core.protocol.openai.responses import chat_logprobs, completion_logprobs
from ovbatch_core.protocol.questions import column_names

EXPECTED = '"prompt", "messages", "text", "context" with "continuation" or "choices", or "query" with "documents"'
VECTOR = pa.list_(pa.float32())  # a writer fixes the length, where all of a job's vectors have the same
INFERRED = pa.null()  # a writer takes the type from the values
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


class ResultColumns(ABC):
    """The columns that hold the answers of one kind of row in one job."""

    types: ClassVar[Mapping[str, pa.DataType]]
    optional_types: ClassVar[Mapping[str, pa.DataType]] = {}  # only where a row has asked for them
    reserved_names: ClassVar[Collection[str]] = ()  # a writer may add these

    def __init__(self, job: Job) -> None:
        self.job = job

    @abstractmethod
    def of_answer(self, fields: Fields, result: Result) -> Fields: ...

    def of_failure(self, fields: Fields) -> Fields:
        return dict.fromkeys(self.types)


@dataclass(frozen=True, kw_only=True)
class RowKind:
    texts: tuple[str, ...] = ()  # its input fields that a table's cell gives as text
    structures: tuple[str, ...] = ()  # and those that it gives as JSON
    options: Collection[str] = ()  # further fields that it reads, and that are also carried into the results
    parse: Callable[[Fields, JobOptions], Request] | None = None  # None for a kind that only an endpoint makes
    columns: Callable[[Job], ResultColumns]
    grader: Callable[[JobOptions], Grader] = Grader

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.texts + self.structures


def _parse_prompt_row(fields: Fields, job: JobOptions) -> Request:
    _refuse_both(fields, "prompt", "messages")
    return sampling.parse_completion((parse_prompt("prompt", fields["prompt"]),), fields, job, "plain")


def _parse_chat_row(fields: Fields, job: JobOptions) -> Request:
    (name,) = input_fields("messages", fields)
    return sampling.parse_chat(name, fields, job, "plain")


class _CompletionColumns(ResultColumns):
    types: ClassVar = dict.fromkeys(("completion", "finish_reason"), pa.string())
    optional_types: ClassVar = {
        "parsed": INFERRED,
        **dict.fromkeys(("completions", "finish_reasons"), pa.list_(pa.string())),
        **dict.fromkeys(("logprobs", "reasoning"), pa.string()),
    }
    _logprobs = staticmethod(completion_logprobs)

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        first = result.generations[0]
        values: Fields = {"completion": first.text, "finish_reason": first.finish_reason}
        if len(result.generations) > 1:
            values["completions"] = [generation.text for generation in result.generations]
            values["finish_reasons"] = [generation.finish_reason for generation in result.generations]
        if first.positions is not None:
            each = [self._logprobs(generation.positions or ()) for generation in result.generations]
            values["logprobs"] = each if len(each) > 1 else each[0]
        if first.reasoning is not None:
            values["reasoning"] = first.reasoning
        if self._asks_for_json(fields):
            values["parsed"] = parsed_json(first.text)
        return values

    def of_failure(self, fields: Fields) -> Fields:
        return super().of_failure(fields) | ({"parsed": None} if self._asks_for_json(fields) else {})

    def _asks_for_json(self, fields: Fields) -> bool:
        options = self.job.options
        sources = (options.overrides, fields, sampling_params.nested(fields) or {}, options.defaults)
        wanted = next(filter(None, (source.get("response_format") for source in sources)), None)
        return self.job.shape == "plain" and isinstance(wanted, dict) and wanted.get("type") != "text"


class _ChatColumns(_CompletionColumns):
    _logprobs = staticmethod(chat_logprobs)


def parsed_json(text: str) -> Any:
    """None for a row that had finished before a retry gave its job a schema."""
    try:
        return escape_surrogates(DECODER.decode(text))
    except (ValueError, RecursionError):
        return None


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


class _ContinuationColumns(ResultColumns):
    types: ClassVar = {"logprob": pa.float64(), "is_greedy": pa.bool_(), "scored_tokens": pa.int64()}

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        (scored,) = result.likelihoods
        return {"logprob": scored.logprob, "is_greedy": scored.is_greedy, "scored_tokens": scored.tokens}


class _ChoicesColumns(ResultColumns):
    types: ClassVar = {
        "choice_logprobs": pa.list_(pa.float64()),
        "choice_is_greedy": pa.list_(pa.bool_()),
        "choice_tokens": pa.list_(pa.int64()),
        "best": pa.int64(),
    }

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        logprobs = [choice.logprob for choice in result.likelihoods]
        return {
            "choice_logprobs": logprobs,
            "choice_is_greedy": [choice.is_greedy for choice in result.likelihoods],
            "choice_tokens": [choice.tokens for choice in result.likelihoods],
            "best": logprobs.index(max(logprobs)),
        }


def _parse_text_row(fields: Fields, job: JobOptions) -> Request:
    text, name = parse_text("text", fields["text"]), job.text_column or "text"
    if job.questions:
        return DecisionRequest(text, job.questions, job.system, name)
    return TextRequest(text, (job.defaults | job.overrides).get("dimensions"), name)


def _text_grader(job: JobOptions) -> Grader:
    if job.classifier and job.classifier.is_multi_label:
        return MultiLabelGrader(job)
    return LabelGrader(job) if job.label_questions else PerplexityGrader(job)


def _text_columns(job: Job) -> ResultColumns:
    if job.options.questions:
        return _LabelColumns(job)
    if job.options.classifier:
        return _ClassifierColumns(job, job.options.classifier)
    if job.options.chunk:
        return _ChunkColumns(job)
    return (
        _EmbeddingColumns(job) if job.embedding_width or job.options.text_kind == "embed" else _PerplexityColumns(job)
    )


class _PerplexityColumns(ResultColumns):
    types: ClassVar = {"logprob": pa.float64(), "scored_tokens": pa.int64(), "perplexity": pa.float64()}

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        (scored,) = result.likelihoods
        perplexity = math.exp(-scored.logprob / scored.tokens)
        return {"logprob": scored.logprob, "scored_tokens": scored.tokens, "perplexity": perplexity}


class _EmbeddingColumns(ResultColumns):
    types: ClassVar = {"embedding": VECTOR}

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        vectors = [np.frombuffer(vector, "<f4") for vector in result.vectors]
        return {"embedding": vectors[0], "embeddings": vectors} if len(vectors) > 1 else {"embedding": vectors[0]}


class _InputsColumns(_EmbeddingColumns):
    optional_types: ClassVar = {"embeddings": pa.list_(VECTOR)}


class _ChunkColumns(ResultColumns):
    types: ClassVar = {"chunks": pa.list_(pa.struct({"start": pa.int64(), "end": pa.int64(), "embedding": VECTOR}))}
    reserved_names = ("chunk", "chunk_start", "chunk_end", "embedding")  # a database table has a row for each chunk

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        chunks = [
            {"start": start, "end": end, "embedding": np.frombuffer(vector, "<f4")}
            for (start, end), vector in zip(result.spans, result.vectors, strict=True)
        ]
        return {"chunks": chunks}


class _LabelColumns(ResultColumns):
    @cached_property
    def types(self) -> Mapping[str, pa.DataType]:  # type: ignore[override]
        types: dict[str, pa.DataType] = {}
        for question in self.job.options.questions:
            probabilities = pa.struct({label.text: pa.float64() for label in question.labels})
            own = {"label": pa.string(), "probabilities": probabilities}
            types |= {name: own.get(part, pa.float64()) for part, name in column_names(question).items()}
        return types

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        values: Fields = {}
        for decision in decide(self.job.options.questions, result, self.job.options.label_bias):
            texts, names = [label.text for label in decision.question.labels], column_names(decision.question)
            values[names["label"]], values[names["confidence"]] = decision.label, decision.confidence
            values[names["probabilities"]] = dict(zip(texts, decision.probabilities, strict=True))
            if "score" in names:
                # Levels that are numbers count as those numbers, and any others as their places from 0.
                is_numeric = all(_NUMBER.fullmatch(text) for text in texts)
                values[names["score"]] = decision.mean(map(float, texts) if is_numeric else range(len(texts)))
        return values


class _ClassifierColumns(ResultColumns):
    def __init__(self, job: Job, classifier: Classifier) -> None:
        super().__init__(job)
        self._classifier = classifier

    @cached_property
    def types(self) -> Mapping[str, pa.DataType]:  # type: ignore[override]
        classifier = self._classifier
        by_label = pa.struct(dict.fromkeys(classifier.labels, pa.float64()))
        if not classifier.question:
            return {"score": pa.float64()} if len(classifier.labels) == 1 else {"label_scores": by_label}
        types = {"label": pa.string(), "confidence": pa.float64(), "probabilities": by_label}
        return types | ({"labels": pa.list_(pa.string())} if classifier.is_multi_label else {})

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        (answer,), labels = result.classifications, self._classifier.labels
        highest, by_label = max(answer.scores), dict(zip(labels, answer.scores, strict=True))
        chosen = [labels[index] for index in self._classifier.chosen(answer.scores)]
        values: Fields = {"label": answer.label, "confidence": highest, "probabilities": by_label, "labels": chosen}
        values |= {"score": highest, "label_scores": by_label}
        return {name: values[name] for name in self.types}


def _parse_pair_row(fields: Fields, job: JobOptions) -> Request:
    query = parse_text("query", fields["query"])
    if kind_of(fields) == "document":
        _refuse_both(fields, "document", "documents")
        documents: tuple[str, ...] = (parse_text("document", fields["document"]),)
    else:
        documents = parse_texts("documents", fields["documents"])
    instruction = job.overrides.get("instruction") or fields.get("instruction") or job.defaults.get("instruction")
    return RerankRequest((query,), documents, parse_text("instruction", instruction) if instruction else None)


class _ScoreColumns(ResultColumns):
    types: ClassVar = {"score": pa.float64()}

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        return {"score": result.relevances[0]}


class _RankingColumns(ResultColumns):
    types: ClassVar = {"scores": pa.list_(pa.float64()), "ranking": pa.list_(pa.int64())}

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        return {"scores": list(result.relevances), "ranking": result.ranking}


class _ResponseColumns(ResultColumns):
    """Each batch line has its own number of questions or inputs, so its answers stay in its `response`."""

    types: ClassVar = {}

    def of_answer(self, fields: Fields, result: Result) -> Fields:
        return {}


# A kind is named after the field that tells it, and jobs store that name. A row is of the first kind that it fits,
# so beside another kind's input, "text" is only a column.
KINDS = {
    "prompt": RowKind(
        texts=("prompt",),
        options=sampling.OPTIONS,
        parse=_parse_prompt_row,
        columns=_CompletionColumns,
        grader=AnswerGrader,
    ),
    "messages": RowKind(
        structures=("messages",),
        options=sampling.OPTIONS,
        parse=_parse_chat_row,
        columns=_ChatColumns,
        grader=AnswerGrader,
    ),
    "continuation": RowKind(
        texts=("context", "continuation"), parse=_parse_continuation_row, columns=_ContinuationColumns
    ),
    "choices": RowKind(
        texts=("context",),
        structures=("choices",),
        options={"gold"},
        parse=_parse_choices_row,
        columns=_ChoicesColumns,
        grader=ChoicesGrader,
    ),
    "text": RowKind(texts=("text",), parse=_parse_text_row, columns=_text_columns, grader=_text_grader),
    "input": RowKind(columns=_InputsColumns),
    "questions": RowKind(columns=_ResponseColumns),
    "document": RowKind(
        texts=("query", "document"), options={"instruction"}, parse=_parse_pair_row, columns=_ScoreColumns
    ),
    "documents": RowKind(
        texts=("query",),
        structures=("documents",),
        options={"instruction"},
        parse=_parse_pair_row,
        columns=_RankingColumns,
        grader=RankingGrader,
    ),
    "queries": RowKind(columns=_RankingColumns),
    "classify": RowKind(columns=_ResponseColumns),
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
