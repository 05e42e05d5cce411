"""Generation under a JSON schema. The `jsonschema` package is the judge, since the product uses another."""

import json
import re
from collections import Counter
from random import Random

import jsonschema
import pytest

from ovbatch_core.errors import ErrorCode, RowError
from tests.reference import TOLERANCE, cases, stored_reference
from tests.support.real_models import SMOLLM
from tests.support.tiny_models import byte_tokenizer, sentencepiece_tokenizer, tiny_llama
from tests.worker.engine_fixture import EngineFixture

REFERENCE = stored_reference(SMOLLM)
TEMPLATE = "{{ messages[0].content }}{{ opening }}"


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": definition}}}


COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
QUESTION = {"messages": [{"role": "user", "content": "What colour is the sky? Answer in JSON."}], "max_tokens": 40}


def test_a_bad_schema_and_json_that_is_cut_off_cost_only_their_rows(smollm):
    plain, good, bad, cut, free = smollm.rows(
        {"prompt": cases.PROMPTS[2], "max_tokens": cases.NEW_TOKENS},
        QUESTION | schema(COLOUR),
        QUESTION | schema({"type": "string", "pattern": "(["}),
        QUESTION | schema(COLOUR) | {"max_tokens": 3},
        {"prompt": "A cat as JSON: ", "response_format": {"type": "json_object"}},
    )
    assert plain.generations[0].text == REFERENCE["completions"][2]["text"]
    assert json.loads(good.generations[0].text) in ({"colour": "red"}, {"colour": "blue"})
    assert good.generations[0].finish_reason == "stop"
    assert bad.code is ErrorCode.INVALID_SCHEMA
    assert cut.code is ErrorCode.INCOMPLETE_JSON
    assert isinstance(json.loads(free.generations[0].text), dict)


def test_openais_rows_get_json_that_is_cut_off_as_openai_gives_it(smollm):
    (choice,) = smollm.chat(**QUESTION | schema(COLOUR) | {"max_tokens": 3, "temperature": 0})["choices"]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["content"].startswith("{")


@pytest.fixture(scope="module", params=[byte_tokenizer, sentencepiece_tokenizer])
def chatty(request, tmp_path_factory):
    """A random model with a chat template, two end tokens, and ids past those of its tokenizer."""
    folder, tokenizer = tmp_path_factory.mktemp("chatty"), request.param()
    tokenizer.chat_template = TEMPLATE
    model = tiny_llama(folder / "model", tokenizer=tokenizer, eos_token_id=[0, 1], max_position_embeddings=512)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVBATCH_MODEL_CACHE", str(folder / "cache"))
        return EngineFixture(str(model), folder)


def token_of(bench, text):
    return max(token for token in range(320) if bench.tokenizer.token_bytes(token) == text.encode())


def row_of(definition, **fields):
    return {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 300, **schema(definition), **fields}


def random_schema(chance, depth=0):
    low = chance.randint(-30, 30)
    lower, upper = chance.choice(["minimum", "exclusiveMinimum"]), chance.choice(["maximum", "exclusiveMaximum"])
    words = ["größe", "España", "日本", 'say "x"', "a\\b", "tab\t", "<s>", "the", "🙂"]
    leaves = [
        {"type": "integer", lower: low, upper: low + chance.randint(2, 200)},
        {"type": "integer", lower: low, "multipleOf": chance.randint(2, 9)},
        {"type": "number", lower: low / 4, upper: low / 4 + chance.choice([0.25, 1, 10])},
        {"allOf": [{"type": "integer", "minimum": low}, {"maximum": low + 5}]},
        {"type": "string", "minLength": chance.randint(0, 2), "maxLength": chance.randint(2, 5)},
        {"type": "string", "pattern": chance.choice(["^[a-zé]+$", r"^\d{2}-[A-F]$", "^(ja|nö)+$"]), "maxLength": 4},
        {"type": "string", "format": chance.choice(["date", "ipv4", "uuid"])},
        {"enum": chance.sample([*words, 1.5, None, [1]], 3)},
        {"type": ["boolean", "null"]},
        {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "uniqueItems": True},
        {"enum": [1, 2, 3], "not": {"const": 2}},
        {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]},
    ]
    if depth == 2 or chance.random() < 0.3:
        return chance.choice(leaves)
    inner = [random_schema(chance, depth + 1) for _ in range(2)]
    keys = chance.sample(words, 2)
    properties = {"properties": dict(zip(keys, inner, strict=True)), "additionalProperties": False}
    return chance.choice(
        [
            {"type": "object", **properties, "required": keys[: chance.randint(1, 2)]},
            {"type": "array", "items": inner[0], "minItems": 1, "maxItems": 2},
            {"anyOf": inner},
        ]
    )


def test_no_success_breaks_a_random_schema(chatty):
    chance = Random(13)
    definitions = [random_schema(chance) for _ in range(100)]
    results = chatty.rows(*(row_of(each, temperature=1, seed=seed) for seed, each in enumerate(definitions)))
    failures = Counter()
    for definition, result in zip(definitions, results, strict=True):
        if isinstance(result, RowError):
            assert re.match('the answer breaks "(uniqueItems|not|oneOf|anyOf)"', result.message), definition
            failures[result.code] += 1
        else:
            answer = json.loads(result.generations[0].text)
            jsonschema.validate(answer, definition, format_checker=jsonschema.FormatChecker())
    assert 0 < failures[ErrorCode.SCHEMA_VIOLATION] < 30


def test_a_model_that_loves_white_space_and_special_tokens_writes_plain_json(chatty):
    bias = dict.fromkeys([0, 1, 319], 100) | {token_of(chatty, blank): 90 for blank in " \n\t"}
    properties = {"<s> the": {"const": [1, "Ä</s>"]}, "b": {"type": "string", "minLength": 2, "maxLength": 2}}
    definition = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    steering = {"x-guidance": {"whitespace_pattern": r"\s+", "key_separator": "="}}
    (result,) = chatty.rows(row_of(definition | steering, logit_bias=bias))
    assert result.generations[0].text == '{"<s> the": [1, "Ä</s>"], "b": "  "}'


@pytest.mark.parametrize("end", [0, 1, 318])
def test_any_end_token_ends_a_number_but_not_before_it_is_valid(chatty, end):
    (result,) = chatty.rows(row_of({"type": "integer", "minimum": 100}, logit_bias={end: 100}, stop_token_ids=[318]))
    assert len(result.generations[0].text) == 3
    assert chatty.outcomes[0].generated[-1] == end


def test_choices_with_penalties_have_the_models_own_logprobs(tiny):
    options = {"n": 4, "seed": 1, "logprobs": 1, "frequency_penalty": 1, "presence_penalty": 1, "max_tokens": 20}
    choices = tiny.complete(prompt="a", **options, **schema({"type": "string", "pattern": "^[0-9]{5}$"}))["choices"]
    assert len({choice["text"] for choice in choices}) == 4
    for choice in choices:
        assert re.fullmatch(r'"\d{5}"', choice["text"])
        (scored,) = tiny.complete(prompt="a" + choice["text"], max_tokens=0, echo=True, logprobs=0)["choices"]
        expected = scored["logprobs"]["token_logprobs"][1:]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("definition", "fields", "code"),
    [
        ({"const": "abc"}, {"stop": "b"}, ErrorCode.INCOMPLETE_JSON),
        ({"const": 123}, {"stop": "3"}, ErrorCode.INCOMPLETE_JSON),
        ({"const": 1, "not": {"const": 1}}, {}, ErrorCode.SCHEMA_VIOLATION),
        ({"const": "2031-02-29", "format": "date"}, {}, ErrorCode.SCHEMA_VIOLATION),
    ],
)
def test_an_openai_request_fails_rather_than_stop_at_an_invalid_answer(tiny, definition, fields, code):
    with pytest.raises(RowError) as raised:
        tiny.complete(prompt="a", **schema(definition), **fields)
    assert raised.value.code is code


def test_json_that_ends_at_the_token_limit_is_whole(tiny):
    (result,) = tiny.rows({"prompt": "a", "max_tokens": 3, **schema({"const": [1]})})
    assert (result.generations[0].text, result.generations[0].finish_reason) == ("[1]", "stop")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its tags are single tokens, as in Qwen3, so that a bias can make it write them."""
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), byte_tokenizer(chat_template=TEMPLATE)
    tokenizer.add_tokens(["<think>", "Hm.", "</think>"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVBATCH_MODEL_CACHE", str(folder / "cache"))
        return EngineFixture(str(tiny_llama(folder / "model", tokenizer=tokenizer)), folder)


@pytest.mark.parametrize(
    ("arguments", "likes", "reasoning"),
    [
        ({"enable_thinking": True}, ["<think>", "Hm.", "</think>"], "Hm."),
        ({"opening": "<think>\n"}, ["Hm.", "</think>"], "Hm."),
        ({"enable_thinking": True}, ["["], None),
        ({}, ["<think>", "Hm.", "</think>"], None),
    ],
)
def test_reasoning_is_free_and_the_answer_is_not(thinker, arguments, likes, reasoning):
    # The penalty moves it on from each token that it likes to the next. It would end the text first if it could.
    bias = {token_of(thinker, text): 90 - rank for rank, text in enumerate(likes)} | {1: 100}
    bias[token_of(thinker, "\n")] = 50
    penalties = {"presence_penalty": 2, "frequency_penalty": 2, "max_tokens": 30}
    (result,) = thinker.rows(row_of({"const": [7]}, chat_template_kwargs=arguments, logit_bias=bias, **penalties))
    assert (result.generations[0].reasoning, result.generations[0].text) == (reasoning, "[7]")


def test_recursive_and_wide_schemas_are_followed(tiny):
    tree = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
    wide = {"type": "object", "properties": {f"p{n}": {"const": n} for n in range(3000)}, "additionalProperties": False}
    definitions = [{"$ref": "#/$defs/tree", "$defs": {"tree": tree}}, wide]
    rows = ({"prompt": "a", "logit_bias": {token_of(tiny, end): 50 for end in "]}"}, **schema(d)} for d in definitions)
    assert [result.generations[0].text for result in tiny.rows(*rows)] == ["[]", "{}"]


def test_a_continued_message_keeps_its_leading_space(chatty):
    row = {"messages": [{"role": "assistant", "content": "hi"}], "max_tokens": 1}
    row["chat_template_kwargs"] = {"continue_final_message": True, "add_generation_prompt": False}
    (result,) = chatty.rows(row | {"logit_bias": {token_of(chatty, " t"): 100}})
    assert result.generations[0].text == " t"
