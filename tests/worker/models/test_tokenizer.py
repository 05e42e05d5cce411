"""The tokenizer agrees with transformers, and tells each token's bytes and place."""

import pytest
from transformers import AutoTokenizer

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.tokenizer import Tokenizer
from tests.support.tiny_models import byte_tokenizer, sentencepiece_tokenizer, tiny_llama

TEXTS = ["", "the  theme\n\tof it ", "naïve 日本語 🙂", "a</s>b", "long " * 100]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system\\nrole') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)


def prepared(folder, saved):
    tiny_llama(folder / "model", tokenizer=saved)
    return Tokenizer(prepare(str(folder / "model"), folder / "cache")), AutoTokenizer.from_pretrained(folder / "model")


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    saved = byte_tokenizer(chat_template=TEMPLATE)
    saved.backend_tokenizer.enable_truncation(8)
    saved.backend_tokenizer.enable_padding(length=16)
    return prepared(tmp_path_factory.mktemp("bytes"), saved)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("sentencepiece"), sentencepiece_tokenizer())


@pytest.fixture(params=["byte_level", "sentencepiece"])
def pair(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_tokens_are_those_of_transformers_and_spell_the_text(pair, text):
    ours, theirs = pair
    assert ours.encode(text) == theirs.encode(text)
    bare = ours.encode(text, special_tokens=False)
    assert bare == theirs.encode(text, add_special_tokens=False)
    space = " " if ours.adds_leading_space and text else ""
    assert b"".join(map(ours.token_bytes, bare)).decode() == space + text


def test_only_sentencepiece_adds_a_space(byte_level, sentencepiece):
    assert (byte_level[0].adds_leading_space, sentencepiece[0].adds_leading_space) == (False, True)


def test_offsets_include_a_tokens_leading_space(byte_level, sentencepiece):
    assert byte_level[0].offsets("a theé") == [0, 1, 3, 5, 5]
    assert sentencepiece[0].offsets("a theé") == [0, 0, 0, 1, 3, 5, 5]


def test_special_and_spare_tokens(pair):
    ours, _ = pair
    assert ours.prefix_token == 0
    assert {0, 1} <= ours.special_tokens
    assert (ours.token_bytes(1), ours.token_bytes(319)) == (b"</s>", b"")


def test_a_chat_is_rendered_by_the_models_template(byte_level):
    ours, _ = byte_level
    chat = [{"role": "user", "content": "hi"}]
    assert ours.render_chat(chat, opening="So") == "<s>[user]hi</s>[assistant]So"
    assert ours.render_chat(chat, add_generation_prompt=False) == "<s>[user]hi</s>"


def test_a_chat_that_cannot_be_rendered_costs_its_row(byte_level, sentencepiece):
    chat = [{"role": "system", "content": "hi"}]
    with pytest.raises(RowError, match="no system role") as refused:
        byte_level[0].render_chat(chat)
    with pytest.raises(RowError, match="no chat template") as lacking:
        sentencepiece[0].render_chat(chat)
    assert refused.value.code == ErrorCode.CHAT_TEMPLATE_ERROR
    assert lacking.value.code == ErrorCode.UNSUPPORTED_BY_MODEL
