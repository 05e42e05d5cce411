"""Logprobs as OpenAI documents them, validated by its own SDK's types where those allow it."""

import pytest
from openai.types.chat import ChatCompletion

from ovbatch_core.domain.results import Alternative, Position
from ovbatch_core.protocol.openai.responses import completion_logprobs
from tests.reference import TOLERANCE, cases, stored_reference
from tests.support.real_models import SMOLLM

REFERENCE = stored_reference(SMOLLM)
SPLIT_CHARACTERS = cases.TEXTS[3]


def token_bytes(text):
    is_escaped = text.startswith("bytes:")
    return bytes.fromhex(text.removeprefix("bytes:").replace("\\x", "")) if is_escaped else text.encode()


@pytest.mark.parametrize("prompt", [SPLIT_CHARACTERS, REFERENCE["echoes"][3]["tokens"]], ids=["text", "ids"])
def test_offsets_point_at_the_character_in_which_each_token_begins(smollm, prompt):
    (choice,) = smollm.complete(prompt=prompt, echo=True, max_tokens=3, temperature=0, logprobs=0)["choices"]
    pieces = [token_bytes(token) for token in choice["logprobs"]["tokens"]]
    assert choice["text"].startswith(SPLIT_CHARACTERS)
    assert any(token.startswith("bytes:") for token in choice["logprobs"]["tokens"])
    whole_characters = [len(b"".join(pieces[:index]).decode(errors="ignore")) for index in range(len(pieces))]
    assert choice["logprobs"]["text_offset"] == whole_characters


def test_max_tokens_zero_generates_nothing(smollm):
    body = smollm.complete(prompt="A cat", max_tokens=0, n=2, logprobs=1)
    assert [(choice["text"], choice["logprobs"]["tokens"]) for choice in body["choices"]] == [("", [])] * 2
    (choice,) = smollm.complete(prompt="A", max_tokens=0, echo=True, logprobs=1)["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("A", [None])


def test_one_entry_follows_the_prompt_even_when_it_ends_the_text(smollm):
    end = min(smollm.engines.model.end_tokens)
    body = smollm.complete(prompt=[5, 6], echo=True, max_tokens=1, temperature=0, logprobs=1, logit_bias={end: 100})
    assert len(body["choices"][0]["logprobs"]["token_logprobs"]) == 3
    assert body["choices"][0]["finish_reason"] == "stop"


def test_values_are_the_models_own_whatever_the_sampling(smollm):
    bent = {"temperature": 1.7, "top_k": 1, "frequency_penalty": 1, "repetition_penalty": 1.0001}
    (choice,) = smollm.complete(prompt=cases.PROMPTS[2], max_tokens=1, logprobs=20, **bent)["choices"]
    (top,), (logprob,) = choice["logprobs"]["top_logprobs"], choice["logprobs"]["token_logprobs"]
    assert logprob == pytest.approx(REFERENCE["completions"][2]["logprobs"][0], abs=TOLERANCE)
    assert (len(top), max(top.values())) == (20, logprob)
    assert choice["logprobs"]["text_offset"] == [len(cases.PROMPTS[2])]


def test_a_chat_lists_its_contents_tokens_with_bytes_and_alternatives(smollm):
    body = smollm.chat(messages=cases.CHATS[0], temperature=0, max_completion_tokens=10, logprobs=True, top_logprobs=3)
    (choice,) = ChatCompletion.model_validate(body).choices
    entries, expected = choice.logprobs.content, REFERENCE["chats"][0]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content == expected["text"]
    assert [entry.logprob for entry in entries] == pytest.approx(expected["logprobs"][:-1], abs=TOLERANCE)
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)


def test_tokens_that_read_alike_do_not_overwrite_each_other():
    likelier, chosen, third = Alternative(1, b"a", -1.0), Alternative(2, b"a", -2.0), Alternative(3, b"a", -3.0)
    (top,) = completion_logprobs([Position(chosen, 0, (likelier, chosen, third))])["top_logprobs"]
    assert top == {"token_id:1": -1.0, "a": -2.0, "token_id:3": -3.0}
