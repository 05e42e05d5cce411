"""Prompts that are tokenised span by span get the tokens of the whole text."""

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from ovbatch_worker.models.token_cache import TokenCache
from tests.support.real_models import GPT2, SMOLLM
from tests.support.tiny_models import byte_tokenizer, sentencepiece_tokenizer

WORDS = [
    "the",
    "he",
    "theme",
    "a",
    "It's",
    "12345",
    "naïve",
    "日本",
    "🙂",
    "e\u0301",
    ",",
    "</s>",
    "<|endoftext|>",
    "x" * 50,
]
GAPS = [" ", " ", " ", "", "  ", "\n", " \n ", "\t", " \u0301"]
texts = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(GAPS)).map("".join), max_size=30).map("".join)
LONG = "the theme of it " * 20


def with_normalizer(normalizer):
    backend = sentencepiece_tokenizer().backend_tokenizer
    backend.normalizer = normalizer
    return backend


def llama_2():
    """As it was first published: the normaliser writes the spaces, and nothing splits words."""
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend = with_normalizer(tokenizers.normalizers.Sequence(steps))
    backend.pre_tokenizer = None
    return backend


def with_added(token, backend=None):
    backend = backend or byte_tokenizer().backend_tokenizer
    backend.add_tokens([token])
    return backend


def with_pre_tokenizer(pre_tokenizer):
    backend = byte_tokenizer().backend_tokenizer
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([pre_tokenizer, backend.pre_tokenizer])
    return backend


def published(name):
    return tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


BACKENDS = {
    "bytes": lambda: byte_tokenizer().backend_tokenizer,
    "sentencepiece": lambda: sentencepiece_tokenizer().backend_tokenizer,
    "prepends": llama_2,
    "strips": lambda: with_normalizer(tokenizers.normalizers.Strip()),
    "token of two words": lambda: with_added("the he"),
    "token that takes spaces": lambda: with_added(tokenizers.AddedToken("the", rstrip=True)),
    "prepends after an added token": lambda: with_added(tokenizers.AddedToken("theme", normalized=False), llama_2()),
    "fixed lengths": lambda: with_pre_tokenizer(tokenizers.pre_tokenizers.FixedLength(3)),
}
PUBLISHED = [pytest.param(name, marks=pytest.mark.slow) for name in (GPT2, SMOLLM)]


def whole(backend):
    return lambda text: tuple(backend.encode(text, add_special_tokens=False).ids)


@pytest.fixture(scope="module", params=[*BACKENDS, *PUBLISHED])
def backend(request):
    return BACKENDS[request.param]() if request.param in BACKENDS else published(request.param)


@pytest.fixture(scope="module")
def cache(backend):
    return TokenCache(backend, whole(backend))


@given(st.sampled_from(["", " ", LONG]), texts, texts, texts)
def test_a_text_and_what_follows_its_ending_get_the_whole_texts_tokens(backend, cache, start, first, second, more):
    text, tokenise = start + first + second, whole(backend)
    assert cache.encode(text) == tokenise(text)
    ending = cache.ending(text)
    assert tokenise(ending + more)[len(tokenise(ending)) :] == tokenise(text + more)[len(tokenise(text)) :]


@pytest.mark.parametrize("name", ["bytes", "sentencepiece", "prepends"])
def test_a_shared_beginning_is_tokenised_once(name):
    backend, tokenised = BACKENDS[name](), []
    cache = TokenCache(backend, lambda text: tokenised.append(text) or whole(backend)(text))
    cache.encode(LONG + "one")
    tokenised.clear()
    cache.encode(LONG + "another")
    assert len("".join(tokenised)) < len(LONG) / 3
    assert cache.ending(LONG + "Answer:") == "t Answer:"
