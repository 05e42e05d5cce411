"""Turns a request into engine tasks for one model: tokens, lengths, truncation and seeds."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.jobs import JobOptions
from ovbatch_core.requests import Chat, Complete, Embed, Prompt, Request, Sampling, Score, Text, Tokens
from ovbatch_worker.chunks import chunk_spans
from ovbatch_worker.engines.tasks import EmbeddingTask, LanguageTask, Task
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class Part:
    """One prompt, continuation or input of a request, and the tasks that answer it."""

    source: Prompt  # as it was sent, but for a chat, which is in its template
    tokens: Tokens  # as the model gets it
    tasks: tuple[Task, ...]
    is_truncated: bool = False
    span: tuple[int, int] | None = None  # where in its text a chunk to embed stands


@dataclass(frozen=True)
class Plan:
    request: Request
    parts: tuple[Part, ...]

    @property
    def tasks(self) -> list[Task]:
        return [task for part in self.parts for task in part.tasks]

    def hurried(self) -> "Plan":
        """The same plan, to go before all others."""
        parts = (
            replace(part, tasks=tuple(replace(task, is_urgent=True) for task in part.tasks)) for part in self.parts
        )
        return Plan(self.request, tuple(parts))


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

    def plan(self, request: Request, row_key: str) -> Plan:
        """`row_key` names the row among all rows of all jobs; it seeds a request that has no seed."""
        return Plan(request, tuple(self._parts(request, row_key)))

    def _parts(self, request: Request, row_key: str) -> list[Part]:
        is_embedder = self._model.kind == "embedding"
        match request:
            case Text() if self._options.text_kind == ("score" if is_embedder else "embed"):
                kind = "an embedding" if is_embedder else "a language"
                raise _wrong_model(f"--kind {self._options.text_kind} cannot be done by {kind} model; name another")
            case Text(text, dimensions) if is_embedder and self._options.chunk:
                spans = chunk_spans(text, self._tokenizer, self._chunk_tokens(), self._options.overlap)
                return [replace(self._to_embed("text", text[slice(*span)], dimensions), span=span) for span in spans]
            case Text(text, dimensions) if is_embedder:
                return [self._to_embed("text", text, dimensions)]
            case _ if self._options.chunk:
                raise _wrong_model('--chunk applies only to plain "text" rows and an embedding model')
            case _ if not is_embedder and (self._options.prefix or self._options.prompt_name):
                raise _wrong_model("--prefix and --prompt-name apply only to an embedding model; use --template")
            case _ if not is_embedder and self._options.defaults.get("dimensions"):
                raise _wrong_model("--dimensions applies only to an embedding model; name one, or leave it out")
            case Embed(inputs, dimensions) if is_embedder:
                return [self._to_embed("input", source, dimensions) for source in inputs]
            case _ if is_embedder:
                raise _wrong_model('the model gives embeddings only; send "text" rows, or use /v1/embeddings')
            case Embed():
                raise _wrong_model("the model is a language model and gives no embeddings; use /v1/completions")
            case Text(text):
                return [self._whole_text(text)]
            case Score(context, continuations):
                return self._continuations(context, continuations)
            case Complete(prompts, sampling, echo):
                return [
                    self._to_continue(
                        "prompt", prompt, self._encode("prompt", prompt), sampling, f"{row_key}/{index}", echo
                    )
                    for index, prompt in enumerate(prompts)
                ]
            case Chat(messages, sampling, template_arguments):
                text = self._tokenizer.render_chat(messages, **template_arguments)
                # The template writes the special tokens itself.
                tokens = tuple(self._tokenizer.encode(text, special_tokens=False))
                return [self._to_continue("messages", text, tokens, sampling, row_key, echo=False)]

    def _to_embed(self, name: str, source: Prompt, dimensions: int | None) -> Part:
        if dimensions and dimensions > self._model.width:
            message = f'"dimensions" is {dimensions:,} and the model\'s vectors have {self._model.width:,}'
            raise RowError(ErrorCode.INVALID_VALUE, message)
        if isinstance(source, str):
            ids, is_cut = self._tokenizer.encode_to_embed(self._prefix() + source)
            tokens = _not_empty(name, tuple(ids))
        else:
            tokens = self._fitted(name, self._encode(name, source), self._model.max_length)
            is_cut = len(tokens) < len(source)
        return Part(source, tokens, (EmbeddingTask(tokens, dimensions),), is_cut)

    def _prefix(self) -> str:
        name, prompts = self._options.prompt_name, self._model.prompts
        if name is None:
            return self._model.default_prompt if self._options.prefix is None else self._options.prefix
        if name not in prompts:
            has = f"it has {', '.join(prompts)}" if prompts else "give the text itself with --prefix"
            raise _wrong_model(f"the model has no prompt named {name!r}; {has}")
        return prompts[name]

    def _chunk_tokens(self) -> int:
        """A chunk may be as long as the model's whole length; the prefix and special tokens then come out of it."""
        chunk, limit = self._options.chunk or 0, self._model.max_length
        room = min(chunk, limit - len(self._tokenizer.encode(self._prefix())))
        if chunk > limit or room <= self._options.overlap:
            message = f"--chunk {chunk} with --overlap {self._options.overlap} does not fit the model's {limit} tokens"
            raise RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)
        return room

    def _whole_text(self, text: str) -> Part:
        """Every token is scored once, in lm-eval's rolling windows: each is as full as the text allows."""
        tokens, size = self._encode("text", text), self._model.max_length
        sequence = (self._prefix_token(), *tokens)
        tasks = []
        for start in range(1, len(sequence), size):
            end = min(start + size, len(sequence))
            first = max(0, end - size - 1)
            tasks.append(LanguageTask(sequence[first:end], score_from=start - first))
        return Part(text, tokens, tuple(tasks))

    def _continuations(self, context: Prompt, continuations: Sequence[Prompt]) -> list[Part]:
        # White space belongs to the token after it, so lm-eval moves it from the context to the continuation.
        head = self._encode("context", context.rstrip() if isinstance(context, str) else context, may_be_empty=True)
        parts = []
        for continuation in continuations:
            if isinstance(context, str) and isinstance(continuation, str):
                tail = self._encode("continuation", context + continuation)[len(head) :]
            else:
                tail = self._encode("continuation", continuation)
            if not tail:
                message = f"the continuation {continuation!r} merges into the context's last token"
                raise RowError(ErrorCode.EMPTY_INPUT, f"{message}; begin it with a space")
            parts.append(self._to_score(continuation, head or (self._prefix_token(),), tail))
        return parts

    def _to_score(self, source: Prompt, head: Tokens, tail: Tokens) -> Part:
        room = self._model.max_length + 1  # the last token is predicted, and takes no position
        if len(tail) >= room or (len(head) + len(tail) > room and not self._truncate):
            raise self._too_long("the context with its continuation", len(head) + len(tail), room, len(tail) < room)
        kept = self._fitted("context", head, room - len(tail))
        return Part(source, kept + tail, (LanguageTask(kept + tail, score_from=len(kept)),), len(kept) < len(head))

    def _to_continue(self, name: str, source: Prompt, whole: Tokens, sampling: Sampling, key: str, echo: bool) -> Part:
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
            tasks = tuple(LanguageTask(tokens, score_from, choice, alternatives) for choice in choices)
        else:
            tasks = (LanguageTask(tokens, score_from, None, alternatives),) if score_from else ()
        return Part(source, tokens, tasks, len(tokens) < len(whole))

    def _with_room_to_generate(self, name: str, tokens: Tokens, sampling: Sampling) -> Tokens:
        limit, wanted = self._model.max_length, sampling.max_tokens
        if len(tokens) + (min(wanted, 1) if sampling.max_tokens_is_default else wanted) <= limit:
            return tokens
        room = limit - (min(wanted, limit // 2) if sampling.max_tokens_is_default else wanted)
        if self._truncate and room > 0:
            return self._fitted(name, tokens, room)
        if len(tokens) >= limit:
            raise self._too_long(f'"{name}"', len(tokens), limit, room > 0)
        message = (
            f'"{name}" has {len(tokens):,} tokens, "max_tokens" is {wanted:,}, and the model takes {limit:,} in all'
        )
        raise RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, f"{message}; lower max_tokens to {limit - len(tokens):,}")

    def _fitted(self, name: str, tokens: Tokens, room: int) -> Tokens:
        if len(tokens) <= room:
            return tokens
        if not self._truncate:
            raise self._too_long(f'"{name}"', len(tokens), room, True)
        return tokens[-room:] if self._truncate == "left" else tokens[:room]

    def _too_long(self, subject: str, length: int, limit: int, can_truncate: bool) -> RowError:
        advice = "shorten it or pass --truncate" if can_truncate and self._is_job else "shorten it"
        message = f"{subject} has {length:,} tokens and the model takes {limit:,}; {advice}"
        return RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)

    def _encode(self, name: str, prompt: Prompt, *, may_be_empty: bool = False) -> Tokens:
        tokens = tuple(self._tokenizer.encode(prompt)) if isinstance(prompt, str) else prompt
        self._check_ids(name, tokens)
        return tokens if may_be_empty else _not_empty(name, tokens)

    def _check_ids(self, name: str, tokens: Tokens) -> None:
        size = self._model.vocabulary_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            stray = next(token for token in tokens if not 0 <= token < size)
            message = f'"{name}" has the token id {stray}, and the model\'s ids run from 0 to {size - 1}'
            raise RowError(ErrorCode.INVALID_TOKEN, message)

    def _prefix_token(self) -> int:
        if self._tokenizer.prefix_token is None:
            raise _wrong_model("the model has no token that begins a text, so it needs a context to score")
        return self._tokenizer.prefix_token


def _not_empty(name: str, tokens: Tokens) -> Tokens:
    if not tokens:
        raise RowError(ErrorCode.EMPTY_INPUT, f'"{name}" has no tokens')
    return tokens


def _wrong_model(message: str) -> RowError:
    return RowError(ErrorCode.UNSUPPORTED_BY_MODEL, message)


def _seed(origin: object, choice: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr((origin, choice)).encode(), digest_size=4).digest(), "little")
