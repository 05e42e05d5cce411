"""Plans a reranking: each query and document as one input of a cross-encoder, or as a language model's prompt."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import zip_longest

from ovbatch_core.constants import Side
from ovbatch_core.domain.requests import RerankRequest, Tokens
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.engines.base import EmbeddingTask, LanguageTask
from ovbatch_worker.inference.parts.prompts import wrong_model
from ovbatch_worker.inference.plan import Part
from ovbatch_worker.models.tokenizer import Tokenizer

# The prompt that Qwen3-Reranker was trained on.
_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_DOCUMENT = "<Document>:"


def cross_encoder_parts(
    request: RerankRequest, tokenizer: Tokenizer, max_length: int, side: Side, prefix: str
) -> Iterator[Part]:
    """The longer text of a pair is cut first, as the tokenizers library does it."""
    if tokenizer.has_chat_template:
        message = "this classifier reads a pair through its chat template, which ovbatch cannot; name a cross-encoder"
        raise wrong_model(message)
    room = max_length - len(tokenizer.join_pair((), ())[0])
    if room < 2:
        raise RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, f"a length of {max_length} tokens has no room for a pair")
    excerpt = lru_cache(maxsize=2)(partial(tokenizer.excerpt, count=room, side=side, special_tokens=False))

    @lru_cache(maxsize=2)
    def length(text: str) -> int:
        return sum(1 for _ in tokenizer.stream(text, special_tokens=False))

    for query, document in _pairs(request):
        first, second = excerpt(prefix + query), excerpt(document)
        lengths = len(first.tokens), len(second.tokens)
        if min(lengths) > room and not (first.is_whole and second.is_whole):
            lengths = length(prefix + query), length(document)
        kept = _longest_first(lengths[0], min(lengths[1], request.max_document_tokens or lengths[1]), room)
        tokens, types = tokenizer.join_pair(first.cut_to(kept[0], side), second.cut_to(kept[1], side))
        yield Part(document, tokens, (EmbeddingTask(tokens, token_types=types),), kept != lengths)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text keeps. Where both are cut, an odd token goes to the longer, or else the second."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def yes_or_no_parts(request: RerankRequest, tokenizer: Tokenizer, max_length: int, side: Side) -> Iterator[Part]:
    """Two for each document, which end in "yes" and in "no". The prefix cache computes what they share once."""

    @lru_cache(maxsize=8)
    def encode(text: str) -> Tokens:
        return tokenizer.excerpt(text, max_length, special_tokens=False).tokens

    if any(len(encode(word)) != 1 for word in ("<|im_start|>", "<|im_end|>", "yes", "no")):
        message = "this language model cannot read the prompt of a reranker; name a cross-encoder or Qwen3-Reranker"
        raise wrong_model(message)
    for query, given in _pairs(request):
        head, document = _around_document(query, given, request.instruction or _INSTRUCTION)
        before, after = encode(_OPENING) + encode(head), encode(_CLOSING)
        room = max_length - len(before) - len(after)
        if room < 1:
            message = f"the query and the instruction leave no room for a document in {max_length:,} tokens"
            raise RowError(ErrorCode.CONTEXT_LENGTH_EXCEEDED, f"{message}; shorten them")
        whole = tokenizer.excerpt(document, room, side, special_tokens=False)
        kept = whole.cut_to(min(room, request.max_document_tokens or room), side)
        for answer in ("yes", "no"):
            tokens = before + kept + after + encode(answer)
            yield Part(given, tokens, (LanguageTask(tokens, len(tokens) - 1),), len(kept) < len(whole.tokens))


def _around_document(query: str, document: str, instruction: str) -> tuple[str, str]:
    """The user's turn, split at the space before the document. vLLM's clients write the whole prompt themselves."""
    if query.startswith(_OPENING) and document.startswith(_DOCUMENT):
        return query.removeprefix(_OPENING) + _DOCUMENT, document.removeprefix(_DOCUMENT).removesuffix(_CLOSING)
    return f"<Instruct>: {instruction}\n<Query>: {query}\n{_DOCUMENT}", f" {document}"


def _pairs(request: RerankRequest) -> Iterator[tuple[str, str]]:
    return zip_longest(request.queries, request.documents, fillvalue=request.queries[0])
