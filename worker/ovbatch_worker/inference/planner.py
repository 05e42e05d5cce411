"""Turns a request into engine tasks for one model: tokens, lengths, truncation and seeds."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

from ovbatch_core.constants import Activation
from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import (
    ChatRequest,
    ClassifyRequest,
    CompletionRequest,
    DecisionRequest,
    EmbeddingRequest,
    Prompt,
    Request,
    RerankRequest,
    Sampling,
    ScoreRequest,
    TextRequest,
    Tokens,
)
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.engines.base import EmbeddingTask, LanguageTask, Preamble
from ovbatch_worker.inference import assembler, limits, pairs
from ovbatch_worker.inference.chunking import chunk_spans
from ovbatch_worker.inference.labels import LabelPlanner
from ovbatch_worker.inference.plan import Assembler, Part, Plan
from ovbatch_worker.inference.reasoning import preamble_of
from ovbatch_worker.inference.stable_chunks import Span, StableChunks
from ovbatch_worker.models.embedding_tokenizer import EmbeddingTokenizer
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Excerpt, Side, Tokenizer

_TEXT_KINDS = {"embedding": "embed", "language": "score"}


class Planner:
    """Checks what the engines do not: given a token past the vocabulary or the context, they answer garbage."""

    def __init__(self, model: PreparedModel, tokenizer: Tokenizer, options: JobOptions | None) -> None:
        """A direct request belongs to no job, and has no options."""
        self._is_job = options is not None
        options = options or JobOptions()
        self._model = model
        self._tokenizer = tokenizer
        self._options = options
        self._truncate = options.truncate
        self._side: Side = options.truncate or "right"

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

    def _parts_and_assembler(self, request: Request, row_key: str) -> tuple[Iterable[Part], Assembler]:
        """One case for each kind of model and request that go together."""
        match self._model.kind, request:
            case "embedding", TextRequest(text, dimensions) if self._options.chunk:
                return self._chunks(text, dimensions), assembler.vectors
            case "embedding", TextRequest(text, dimensions, name):
                return [self._to_embed(name, text, dimensions)], assembler.vectors
            case "embedding", EmbeddingRequest(inputs, dimensions):
                return self._inputs("input", inputs, dimensions), assembler.vectors
            case "classifier", TextRequest(text, _, name):
                return self._classification(name, ClassifyRequest((text,)))
            case "classifier", ClassifyRequest() as classify:
                return self._classification("input", classify)
            case "classifier", RerankRequest() as rerank:
                return self._cross_encoding(rerank)
            case "classifier", _:
                raise _wrong_model('the model is a classifier or a reranker; send "text", or "query" with "documents"')
            case _, ClassifyRequest():
                raise _wrong_model("the model has no classification head; name a classifier, or use /v1/decisions")
            case "embedding", RerankRequest():
                raise _wrong_model("the model gives embeddings only; to rerank, name a cross-encoder")
            case "embedding", _:
                rows = '"text" rows (--template makes them with --kind embed, and --system never)'
                raise _wrong_model(f"the model gives embeddings only; send {rows}, or use /v1/embeddings")
            case _, TextRequest(text):
                return [self._whole_text(text)], assembler.likelihoods
            case _, ScoreRequest(context, continuations):
                return self._continuations(context, continuations), assembler.likelihoods
            case _, DecisionRequest() as decision:
                return self._label_planner.parts(decision), partial(assembler.label_likelihoods, decision)
            case _, RerankRequest() as rerank:
                return self._yes_or_no(rerank)
            case _, CompletionRequest() as completion:
                return self._completions(completion, row_key), partial(
                    assembler.completions, completion, self._tokenizer
                )
            case _, ChatRequest() as chat:
                return [self._chat(chat, row_key)], partial(assembler.chat_replies, chat, self._tokenizer)
        raise _wrong_model("the model is a language model and gives no embeddings; use /v1/completions")

    def _check_options(self, request: Request) -> None:
        """Refuses the job's options that this model cannot honour for this request."""
        options, is_embedder = self._options, self._model.kind == "embedding"
        if isinstance(request, TextRequest) and options.text_kind not in (None, _TEXT_KINDS.get(self._model.kind)):
            kind = f"{'an' if is_embedder else 'a'} {self._model.kind}"
            raise _wrong_model(f"--kind {options.text_kind} cannot be done by {kind} model; name another")
        if isinstance(request, TextRequest) and (options.gold_column or options.group_by):
            self._check_grading()
        if options.chunk and not (is_embedder and isinstance(request, TextRequest)):
            raise _wrong_model('--chunk applies only to plain "text" rows and an embedding model')
        if self._model.kind == "language" and (options.prefix or options.prompt_name):
            raise _wrong_model("--prefix and --prompt-name do not apply to a language model; use --template")
        if not is_embedder and options.defaults.get("dimensions"):
            raise _wrong_model("--dimensions applies only to an embedding model; name one, or leave it out")

    def _check_grading(self) -> None:
        """Which metric a bare text has depends on the model, so the file's validation cannot tell."""
        classifier = self._model.classifier
        if classifier and classifier.question:
            return
        if self._options.gold_column:
            message = "this model gives a text no label, so --gold-column, --gold-as and --match do not apply"
            raise _wrong_model(f"{message}; name a classifier, or ask a --question")
        if self._model.kind != "language":
            raise _wrong_model("--group-by splits a metric, and this model's answers have none; leave it out")

    def _inputs(
        self, name: str, inputs: Sequence[Prompt], dimensions: int | None, max_length: int | None = None
    ) -> list[Part]:
        if (self._options.prefix or self._options.prompt_name) and tuple in map(type, inputs):
            message = '"input" has token ids, and --prefix and --prompt-name go only before text; send text'
            raise RowError(ErrorCode.UNSUPPORTED_FIELD, message)
        return [self._to_embed(name, source, dimensions, max_length) for source in inputs]

    def _classification(self, name: str, request: ClassifyRequest) -> tuple[list[Part], Assembler]:
        model, parts = self._model, self._inputs(name, request.inputs, None, self._max_length(request))
        if len(set(model.labels)) < len(model.labels):
            raise _wrong_model("two of the model's labels have one name; mend id2label in its config.json")
        return parts, partial(assembler.classifications, model.labels, _activation(request, model.activation))

    def _cross_encoding(self, request: RerankRequest) -> tuple[Iterable[Part], Assembler]:
        model, side = self._model, self._truncate or self._tokenizer.truncation_side
        if len(model.labels) != 1:
            message = f"the model gives {len(model.labels):,} labels, and a reranker gives one score"
            raise _wrong_model(f'{message}; name a cross-encoder, or send "text" rows to classify')
        if request.instruction:
            raise _wrong_model('a cross-encoder reads no "instruction" or --instruction; put it into the query')
        parts = pairs.cross_encoder_parts(request, self._tokenizer, self._max_length(request), side, self._prefix())
        return parts, partial(assembler.cross_encoder_relevances, _activation(request, model.pair_activation))

    def _yes_or_no(self, request: RerankRequest) -> tuple[Iterable[Part], Assembler]:
        request = replace(request, instruction=request.instruction or self._model.default_prompt)
        parts = pairs.yes_or_no_parts(request, self._tokenizer, self._max_length(request), self._side)
        return parts, partial(assembler.yes_or_no_relevances, _activation(request, self._model.pair_activation))

    def _max_length(self, request: ClassifyRequest | RerankRequest) -> int:
        return min(request.max_length or self._model.max_length, self._model.max_length)

    def chunk_spans(self, text: str, dimensions: int | None = None) -> list[Span]:
        size, overlap = self._chunk_tokens(), self._options.overlap
        if self._options.stable_chunks:
            found = StableChunks(text, self._tokenizer.starts(text), self._fits).spans(size, overlap)
        else:
            found = chunk_spans(text, self._tokenizer, size, overlap)
        most = min(limits.MAX_CHUNKS, limits.MAX_CHUNK_VALUES // (dimensions or self._model.width))
        spans = list(islice(found, most + 1))
        limits.check_size(len(spans), most, "chunks")
        if not spans:
            raise RowError(ErrorCode.EMPTY_INPUT, '"text" has only white space')
        return spans

    def _fits(self, text: str, size: int) -> bool:
        """A text can take more tokens after a prefix than on its own."""
        tokens = self._tokenizer.excerpt(text, size, special_tokens=False).tokens
        return len(tokens) <= size and not self._text_encoder.encode(text)[1]

    def _chunks(self, text: str, dimensions: int | None) -> Iterator[Part]:
        spans = self.chunk_spans(text, dimensions)
        return (replace(self._to_embed("text", text[slice(*span)], dimensions), span=span) for span in spans)

    def _chat(self, chat: ChatRequest, key: str) -> Part:
        text = self._tokenizer.render_chat(chat.messages, **chat.template_arguments)
        # The template writes the special tokens itself.
        whole = self._tokenizer.excerpt(text, self._model.max_length, self._side, special_tokens=False)
        preamble = preamble_of(chat, text, self._tokenizer)
        return self._to_continue(chat.input_field, text, whole, chat.sampling, key, preamble=preamble)

    def _completions(self, request: CompletionRequest, key: str) -> Iterator[Part]:
        name, sampling, echo = request.input_field, request.sampling, request.echo
        characters = logprobs = 0
        for index, prompt in enumerate(request.prompts):
            whole = self._encode(name, prompt, self._side)
            part = self._to_continue(name, prompt, whole, sampling, f"{key}/{index}", echo=echo)
            if echo:
                characters += sampling.n * sum(len(self._tokenizer.token_bytes(token)) for token in part.tokens)
                limits.check_size(characters, limits.MAX_ECHOED_CHARACTERS, "echoed characters")
            if echo and sampling.logprobs is not None:
                logprobs += sampling.n * len(part.tokens) * (1 + sampling.logprobs)
                limits.check_size(logprobs, limits.MAX_ECHOED_LOGPROBS, "echoed logprobs")
            yield part

    def _to_embed(self, name: str, source: Prompt, dimensions: int | None, max_length: int | None = None) -> Part:
        if dimensions and dimensions > self._model.width:
            message = f'"dimensions" is {dimensions:,} and the model\'s vectors have {self._model.width:,}'
            raise RowError(ErrorCode.INVALID_VALUE, message)
        if isinstance(source, str):
            tokens, is_cut = self._text_encoder.encode(source, self._truncate, max_length)
            _check_not_empty(name, tokens)
        else:
            tokens = self._truncated(name, self._encode(name, source, self._side), max_length or self._model.max_length)
            is_cut = len(tokens) < len(source)
        return Part(source, tokens, (EmbeddingTask(tokens, dimensions),), is_cut)

    @cached_property
    def _label_planner(self) -> LabelPlanner:
        return LabelPlanner(self._tokenizer, self._model.max_length, self._truncate)

    @cached_property
    def _text_encoder(self) -> EmbeddingTokenizer:
        return EmbeddingTokenizer(self._model, self._tokenizer, self._prefix(), self._options.prompt_name)

    def _prefix(self) -> str:
        name, prompts = self._options.prompt_name, self._model.prompts
        if name is None:
            return self._model.default_prompt if self._options.prefix is None else self._options.prefix
        if name not in prompts:
            has = f"it has {', '.join(prompts)}" if prompts else "give the text itself with --prefix"
            raise _wrong_model(f"the model has no prompt named {name!r} for --prompt-name; {has}")
        return prompts[name]

    def _chunk_tokens(self) -> int:
        """A chunk may be as long as the model's whole length; the prefix and special tokens then come out of it."""
        chunk, limit = self._options.chunk or 0, self._text_encoder.max_length
        room = min(chunk, self._text_encoder.room())
        if chunk > limit or room <= self._options.overlap:
            message = f"--chunk {chunk} with --overlap {self._options.overlap} does not fit the model's {limit} tokens"
            raise RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)
        return room

    def _whole_text(self, text: str) -> Part:
        """Every token is scored once, in lm-eval's rolling windows: each is as full as the text allows."""
        tokens, size = tuple(islice(self._tokenizer.stream(text), limits.MAX_TOKENS + 1)), self._model.max_length
        limits.check_size(len(tokens), limits.MAX_TOKENS, "tokens")
        self._check_ids("text", tokens)
        _check_not_empty("text", tokens)
        tasks = []
        for start in range(0, len(tokens), size):
            end = min(start + size, len(tokens))
            window = tokens[end - size - 1 : end] if start else (self._prefix_token(), *tokens[:end])
            tasks.append(LanguageTask(window, score_from=len(window) - (end - start)))
        return Part(text, tokens, tuple(tasks))

    def _continuations(self, context: Prompt, continuations: Sequence[Prompt]) -> Iterator[Part]:
        # White space belongs to the token after it, so lm-eval moves it from the context to the continuation.
        words = context.rstrip() if isinstance(context, str) else context
        head = self._encode("context", words, self._side, may_be_empty=True)
        head = head if head.tokens else Excerpt((self._prefix_token(),))
        ending = self._tokenizer.ending(words) if isinstance(words, str) else ""
        skipped = len(self._tokenizer.encode(ending))
        for continuation in continuations:
            if isinstance(context, str) and isinstance(continuation, str):
                text = ending + context[len(words) :] + continuation
                joined = self._tokenizer.excerpt(text, skipped + self._model.max_length)
                tail = replace(joined, tokens=joined.tokens[skipped:])
                self._check_ids("continuation", tail.tokens)
            else:
                tail = self._encode("continuation", continuation, "right")
            if not tail.tokens:
                message = f"the continuation {continuation!r} merges into the context's last token"
                raise RowError(ErrorCode.EMPTY_INPUT, f"{message}; begin it with a space")
            yield self._to_score(continuation, head, tail)

    def _to_score(self, source: Prompt, head: Excerpt, tail: Excerpt) -> Part:
        room = self._model.max_length + 1  # the last token is predicted, and takes no position
        fits = len(tail.tokens) < room
        if not fits or (len(head.tokens) + len(tail.tokens) > room and not self._truncate):
            both = Excerpt(head.tokens + tail.tokens, head.is_whole and tail.is_whole)
            raise self._too_long("the context with its continuation", both, room, fits)
        kept = self._truncated("context", head, room - len(tail.tokens))
        tokens = kept + tail.tokens
        return Part(source, tokens, (LanguageTask(tokens, score_from=len(kept)),), len(kept) < len(head.tokens))

    def _to_continue(
        self,
        name: str,
        source: Prompt,
        whole: Excerpt,
        sampling: Sampling,
        key: str,
        *,
        echo: bool = False,
        preamble: Preamble = "nothing",
    ) -> Part:
        self._check_ids("logit_bias", tuple(sampling.logit_bias))
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        tokens = self._with_room_to_generate(name, whole, sampling)
        max_tokens = min(sampling.max_tokens, self._model.max_length - len(tokens))
        score_from = 1 if echo and sampling.logprobs is not None else None
        alternatives = sampling.logprobs or 0
        if max_tokens:
            # The pipeline gives all unseeded requests the same seed, and lets one request's choices share state.
            origin = key if sampling.seed is None else (sampling.seed, tokens)
            choices = (replace(sampling, max_tokens=max_tokens, n=1, seed=_seed(origin, n)) for n in range(sampling.n))
            tasks = tuple(
                LanguageTask(tokens, score_from, choice, alternatives, preamble=preamble) for choice in choices
            )
        else:
            tasks = (LanguageTask(tokens, score_from, None, alternatives),) if score_from else ()
        return Part(source, tokens, tasks, len(tokens) < len(whole.tokens))

    def _with_room_to_generate(self, name: str, whole: Excerpt, sampling: Sampling) -> Tokens:
        length, limit, wanted = len(whole.tokens), self._model.max_length, sampling.max_tokens
        if length + (min(wanted, 1) if sampling.max_tokens_is_default else wanted) <= limit:
            return whole.tokens
        room = limit - (min(wanted, limit // 2) if sampling.max_tokens_is_default else wanted)
        if self._truncate and room > 0:
            return self._truncated(name, whole, room)
        if length >= limit:
            raise self._too_long(f'"{name}"', whole, limit, room > 0)
        field = sampling.max_tokens_field
        message = f'"{name}" has {length:,} tokens, "{field}" is {wanted:,}, and the model takes {limit:,} in all'
        raise RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, f"{message}; lower {field} to {limit - length:,}")

    def _truncated(self, name: str, whole: Excerpt, room: int) -> Tokens:
        if len(whole.tokens) > room and not self._truncate:
            raise self._too_long(f'"{name}"', whole, room, True)
        return whole.cut_to(room, self._side)

    def _too_long(self, subject: str, whole: Excerpt, limit: int, can_truncate: bool) -> RowError:
        advice = "shorten it or pass --truncate" if can_truncate and self._is_job else "shorten it"
        length = f"{len(whole.tokens):,}" if whole.is_whole else f"more than {limit:,}"
        message = f"{subject} has {length} tokens and the model takes {limit:,}; {advice}"
        return RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)

    def _encode(self, name: str, prompt: Prompt, side: Side, *, may_be_empty: bool = False) -> Excerpt:
        whole = (
            self._tokenizer.excerpt(prompt, self._model.max_length, side)
            if isinstance(prompt, str)
            else Excerpt(prompt)
        )
        self._check_ids(name, whole.tokens)
        if not may_be_empty:
            _check_not_empty(name, whole.tokens)
        return whole

    def _check_ids(self, name: str, tokens: Tokens) -> None:
        size = self._model.vocabulary_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            invalid = next(token for token in tokens if not 0 <= token < size)
            message = f'"{name}" has the token id {invalid}, and the model\'s ids run from 0 to {size - 1}'
            raise RowError(ErrorCode.INVALID_TOKEN, message)

    def _prefix_token(self) -> int:
        if self._tokenizer.prefix_token is None:
            raise _wrong_model("the model has no token that begins a text, so it needs a context to score")
        return self._tokenizer.prefix_token


def _check_not_empty(name: str, tokens: Tokens) -> None:
    if not tokens:
        raise RowError(ErrorCode.EMPTY_INPUT, f'"{name}" has no tokens')


def _activation(request: ClassifyRequest | RerankRequest, usual: Activation) -> Activation:
    return usual if request.use_activation else "identity"


def _wrong_model(message: str) -> RowError:
    return RowError(ErrorCode.UNSUPPORTED_BY_MODEL, message)


def _seed(origin: object, choice: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr((origin, choice)).encode(), digest_size=4).digest(), "little")
