"""Turns a request into a plan for one model, or refuses a request and a model that do not go together."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from ovbatch_core.constants import Activation
from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import (
    ChatRequest,
    ClassifyRequest,
    CompletionRequest,
    DecisionRequest,
    EmbeddingRequest,
    Request,
    RerankRequest,
    ScoreRequest,
    TextRequest,
)
from ovbatch_core.errors import RowError
from ovbatch_worker.inference import assembler, limits
from ovbatch_worker.inference.parts import pairs
from ovbatch_worker.inference.parts.embedding import EmbeddingPlanner
from ovbatch_worker.inference.parts.generation import GenerationPlanner
from ovbatch_worker.inference.parts.labels import LabelPlanner
from ovbatch_worker.inference.parts.prompts import PromptEncoder, wrong_model
from ovbatch_worker.inference.parts.scoring import ScoringPlanner
from ovbatch_worker.inference.plan import Assembler, Part, Plan
from ovbatch_worker.inference.stable_chunks import Span
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Tokenizer

_TEXT_KINDS = {"embedding": "embed", "language": "score"}


class Planner:
    def __init__(self, model: PreparedModel, tokenizer: Tokenizer, options: JobOptions | None) -> None:
        """A direct request belongs to no job, and has no options."""
        self._model = model
        self._tokenizer = tokenizer
        self._options = options or JobOptions()
        self._prompts = PromptEncoder(model, tokenizer, options)
        self._scoring = ScoringPlanner(model, tokenizer, self._prompts)
        self._generation = GenerationPlanner(model, tokenizer, self._prompts)
        self._embedding = EmbeddingPlanner(model, tokenizer, self._prompts, self._options)

    def plan(self, request: Request, row_key: str) -> Plan:
        """`row_key` names the row among all rows of all jobs; it seeds a request that has no seed."""
        self._check_options(request)
        planned, assemble = self._parts_and_assembler(request, row_key)
        parts, tokens = [], 0
        for part in planned:
            parts.append(part)
            tokens += len(part.tokens)
            limits.check_size(tokens, limits.MAX_TOKENS, "tokens")
        return Plan(request, tuple(parts), assemble)

    def tokenise_ahead(self, requests: Iterable[Request]) -> None:
        """For the requests that are planned next. An encoder on a GPU takes texts faster than one core tokenises."""
        if self._model.kind != "language" and not (self._options.chunk or self._model.chat):
            with suppress(RowError):  # each row's plan reports it
                prefix = self._embedding.prefix()
                self._tokenizer.encode_ahead(prefix + each.text for each in requests if isinstance(each, TextRequest))

    def chunk_spans(self, text: str) -> list[Span]:
        return self._embedding.chunk_spans(text)

    def _parts_and_assembler(self, request: Request, row_key: str) -> tuple[Iterable[Part], Assembler]:
        """One case for each kind of model and request that go together."""
        match self._model.kind, request:
            case "embedding", TextRequest(text, dimensions) if self._options.chunk:
                return self._embedding.chunks(text, dimensions), assembler.vectors
            case "embedding", TextRequest(text, dimensions, name):
                return [self._embedding.to_embed(name, text, dimensions)], assembler.vectors
            case "embedding", EmbeddingRequest(inputs, dimensions):
                return self._embedding.inputs("input", inputs, dimensions), assembler.vectors
            case "classifier", TextRequest(text, _, name):
                return self._classification(name, ClassifyRequest((text,)))
            case "classifier", ClassifyRequest() as classify:
                return self._classification("input", classify)
            case "classifier", RerankRequest() as rerank:
                return self._cross_encoding(rerank)
            case "classifier", _:
                raise wrong_model('the model is a classifier or a reranker; send "text", or "query" with "documents"')
            case _, ClassifyRequest():
                raise wrong_model("the model has no classification head; name a classifier, or use /v1/decisions")
            case "embedding", RerankRequest():
                raise wrong_model("the model gives embeddings only; to rerank, name a cross-encoder")
            case "embedding", _:
                rows = '"text" rows (--template makes them with --kind embed, and --system never)'
                raise wrong_model(f"the model gives embeddings only; send {rows}, or use /v1/embeddings")
            case _, TextRequest(text):
                return [self._scoring.whole_text(text)], assembler.likelihoods
            case _, ScoreRequest(context, continuations):
                return self._scoring.continuations(context, continuations), assembler.likelihoods
            case _, DecisionRequest() as decision:
                return self._label_planner.parts(decision), partial(assembler.label_likelihoods, decision)
            case _, RerankRequest() as rerank:
                return self._yes_or_no(rerank)
            case _, CompletionRequest() as completion:
                return self._generation.completions(completion, row_key), partial(
                    assembler.completions, completion, self._tokenizer
                )
            case _, ChatRequest() as chat:
                return [self._generation.chat(chat, row_key)], partial(assembler.chat_replies, chat, self._tokenizer)
        raise wrong_model("the model is a language model and gives no embeddings; use /v1/completions")

    def _check_options(self, request: Request) -> None:
        """Refuses the job's options that this model cannot honour for this request."""
        options, is_embedder = self._options, self._model.kind == "embedding"
        if isinstance(request, TextRequest) and options.text_kind not in (None, _TEXT_KINDS.get(self._model.kind)):
            kind = f"{'an' if is_embedder else 'a'} {self._model.kind}"
            raise wrong_model(f"--kind {options.text_kind} cannot be done by {kind} model; name another")
        if isinstance(request, TextRequest) and (options.gold_column or options.group_by):
            self._check_grading()
        if options.chunk and not (is_embedder and isinstance(request, TextRequest)):
            raise wrong_model('--chunk applies only to plain "text" rows and an embedding model')
        if self._model.kind == "language" and (options.prefix or options.prompt_name):
            raise wrong_model("--prefix and --prompt-name do not apply to a language model; use --template")
        if not is_embedder and options.defaults.get("dimensions"):
            raise wrong_model("--dimensions applies only to an embedding model; name one, or leave it out")

    def _check_grading(self) -> None:
        """Which metric a bare text has depends on the model, so the file's validation cannot tell."""
        classifier = self._model.classifier
        if classifier and classifier.question:
            return
        if self._options.gold_column:
            message = "this model gives a text no label, so --gold-column, --gold-as and --match do not apply"
            raise wrong_model(f"{message}; name a classifier, or ask a --question")
        if self._model.kind != "language":
            raise wrong_model("--group-by splits a metric, and this model's answers have none; leave it out")

    def _classification(self, name: str, request: ClassifyRequest) -> tuple[list[Part], Assembler]:
        model, parts = self._model, self._embedding.inputs(name, request.inputs, None, self._max_length(request))
        if len(set(model.labels)) < len(model.labels):
            raise wrong_model("two of the model's labels have one name; mend id2label in its config.json")
        return parts, partial(assembler.classifications, model.labels, _activation(request, model.activation))

    def _cross_encoding(self, request: RerankRequest) -> tuple[Iterable[Part], Assembler]:
        model, side = self._model, self._prompts.truncate or self._tokenizer.truncation_side
        if len(model.labels) != 1:
            message = f"the model gives {len(model.labels):,} labels, and a reranker gives one score"
            raise wrong_model(f'{message}; name a cross-encoder, or send "text" rows to classify')
        if request.instruction:
            raise wrong_model('a cross-encoder reads no "instruction" or --instruction; put it into the query')
        parts = pairs.cross_encoder_parts(
            request, self._tokenizer, self._max_length(request), side, self._embedding.prefix()
        )
        return parts, partial(assembler.cross_encoder_relevances, _activation(request, model.pair_activation))

    def _yes_or_no(self, request: RerankRequest) -> tuple[Iterable[Part], Assembler]:
        request = replace(request, instruction=request.instruction or self._model.default_prompt)
        parts = pairs.yes_or_no_parts(request, self._tokenizer, self._max_length(request), self._prompts.side)
        return parts, partial(assembler.yes_or_no_relevances, _activation(request, self._model.pair_activation))

    def _max_length(self, request: ClassifyRequest | RerankRequest) -> int:
        return min(request.max_length or self._model.max_length, self._model.max_length)

    @cached_property
    def _label_planner(self) -> LabelPlanner:
        return LabelPlanner(self._tokenizer, self._model.max_length, self._prompts.truncate)


def _activation(request: ClassifyRequest | RerankRequest, usual: Activation) -> Activation:
    return usual if request.use_activation else "identity"
