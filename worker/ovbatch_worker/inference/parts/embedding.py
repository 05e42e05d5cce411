"""The parts that embed or classify a text, after its prefix, whole or in chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import Prompt
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.engines.base import EmbeddingTask
from ovbatch_worker.inference import limits
from ovbatch_worker.inference.chunking import chunk_spans
from ovbatch_worker.inference.parts.prompts import PromptEncoder, check_not_empty, wrong_model
from ovbatch_worker.inference.plan import Part
from ovbatch_worker.inference.stable_chunks import Span, StableChunks
from ovbatch_worker.models.embedding_tokenizer import EmbeddingTokenizer
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Tokenizer


class EmbeddingPlanner:
    def __init__(self, model: PreparedModel, tokenizer: Tokenizer, prompts: PromptEncoder, options: JobOptions) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._options = options

    def inputs(
        self, name: str, inputs: Sequence[Prompt], dimensions: int | None, max_length: int | None = None
    ) -> list[Part]:
        if (self._options.prefix or self._options.prompt_name) and tuple in map(type, inputs):
            message = '"input" has token ids, and --prefix and --prompt-name go only before text; send text'
            raise RowError(ErrorCode.UNSUPPORTED_FIELD, message)
        return [self.to_embed(name, source, dimensions, max_length) for source in inputs]

    def to_embed(self, name: str, source: Prompt, dimensions: int | None, max_length: int | None = None) -> Part:
        if dimensions and dimensions > self._model.width:
            message = f'"dimensions" is {dimensions:,} and the model\'s vectors have {self._model.width:,}'
            raise RowError(ErrorCode.INVALID_VALUE, message)
        if isinstance(source, str):
            tokens, is_cut = self._text_encoder.encode(source, self._prompts.truncate, max_length)
            check_not_empty(name, tokens)
        else:
            tokens = self._prompts.truncated(
                name, self._prompts.encode(name, source, self._prompts.side), max_length or self._model.max_length
            )
            is_cut = len(tokens) < len(source)
        return Part(source, tokens, (EmbeddingTask(tokens, dimensions),), is_cut)

    def chunks(self, text: str, dimensions: int | None) -> Iterator[Part]:
        spans = self.chunk_spans(text, dimensions)
        return (replace(self.to_embed("text", text[slice(*span)], dimensions), span=span) for span in spans)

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

    def prefix(self) -> str:
        name, prompts = self._options.prompt_name, self._model.prompts
        if name is None:
            return self._model.default_prompt if self._options.prefix is None else self._options.prefix
        if name not in prompts:
            has = f"it has {', '.join(prompts)}" if prompts else "give the text itself with --prefix"
            raise wrong_model(f"the model has no prompt named {name!r} for --prompt-name; {has}")
        return prompts[name]

    @cached_property
    def _text_encoder(self) -> EmbeddingTokenizer:
        return EmbeddingTokenizer(self._model, self._tokenizer, self.prefix(), self._options.prompt_name)

    def _chunk_tokens(self) -> int:
        """A chunk may be as long as the model's whole length; the prefix and special tokens then come out of it."""
        chunk, limit = self._options.chunk or 0, self._text_encoder.max_length
        room = min(chunk, self._text_encoder.room())
        if chunk > limit or room <= self._options.overlap:
            message = f"--chunk {chunk} with --overlap {self._options.overlap} does not fit the model's {limit} tokens"
            raise RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, message)
        return room

    def _fits(self, text: str, size: int) -> bool:
        """A text can take more tokens after a prefix than on its own."""
        tokens = self._tokenizer.excerpt(text, size, special_tokens=False).tokens
        return len(tokens) <= size and not self._text_encoder.encode(text)[1]
