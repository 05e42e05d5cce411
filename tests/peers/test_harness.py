"""The harness backend beside a live `hf` backend."""

import json

import pytest
from lm_eval.api.instance import Instance

from ovbatch.harness.lm import OvbatchLM
from tests.cli.harness.local_tasks import ALL_TASKS, CASES, Case, assert_same, evaluate, evaluate_with_hf, stored
from tests.peers.tiny_models import save_tiny
from tests.support.tiny_models import byte_tokenizer, sentencepiece_tokenizer

NO_SYSTEM_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if turn.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "{{ turn.role }}{{ mark }} {{ turn.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OVBATCH_HOME", str(tmp_path / "home"))


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setenv("OVBATCH_MODEL_CACHE", str(tmp_path / "cache"))

    def save(tokenizer, **generation):
        folder = tmp_path / "model"
        save_tiny(folder, "llama", vocab_size=len(tokenizer))
        tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, **generation}))
        return str(folder)

    return save


def generations(model, gen_kwargs):
    prompts = ["the", "a cat", "he said", "one two", "tea time", "x", "hello there", "the end"]
    return model.generate_until([Instance("generate_until", {}, (prompt, gen_kwargs), 0) for prompt in prompts])


@pytest.mark.parametrize("name", CASES)
def test_hf_gives_our_answers_and_the_stored_ones(name):
    case = CASES[name]
    reference = evaluate_with_hf(case)
    assert_same(stored(name), reference)
    with OvbatchLM(**case.model_args) as model:
        assert_same(evaluate(model, ALL_TASKS, **case.harness_args), reference)


@pytest.mark.parametrize(
    ("model_args", "harness_args"),
    [
        ({}, {}),
        ({"add_bos_token": False, "prefix_token_id": 1, "max_length": 40}, {}),
        ({"chat_template_args": {"mark": "!"}}, {"apply_chat_template": True, "system_instruction": "be brief"}),
    ],
)
def test_a_sentencepiece_model_that_adds_a_first_token_agrees(tiny, model_args, harness_args):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.chat_template = NO_SYSTEM_TEMPLATE
    case = Case({"pretrained": tiny(tokenizer), **model_args}, harness_args)
    # Random bytes are not text, and each decoder marks them in its own way.
    tasks = [task for task in ALL_TASKS if task != "tiny_generation"]
    with OvbatchLM(**case.model_args) as model:
        assert_same(evaluate(model, tasks, **harness_args), evaluate_with_hf(case, tasks))


def test_generation_follows_the_models_own_settings_and_the_tasks(tiny):
    from lm_eval.models.huggingface import HFLM

    folder = tiny(byte_tokenizer(), repetition_penalty=1.5)
    hf = HFLM(folder, device="cpu", think_end_token="e")
    with OvbatchLM(folder, think_end_token="e") as model:
        for gen_kwargs in (
            {"max_gen_toks": 30},
            {"max_new_tokens": 30, "repetition_penalty": 1.0, "num_beams": 1},
            {"max_gen_toks": 252, "max_length": 12},
            {"max_gen_toks": 10, "do_sample": True, "temperature": 1.5, "top_k": 1},
        ):
            assert generations(model, gen_kwargs) == generations(hf, gen_kwargs), gen_kwargs


def test_a_completion_is_decoded_as_a_text_of_its_own(tiny):
    from lm_eval.models.huggingface import HFLM

    from ovbatch.harness.generation import Generations
    from ovbatch.harness.model_info import TokenizerOptions, describe_served

    tokenizer = sentencepiece_tokenizer()
    tokenizer.clean_up_tokenization_spaces = True
    folder = tiny(tokenizer)
    ours = Generations(describe_served(folder, TokenizerOptions()), seed=None, think_end_token=None)
    tokens = tokenizer.convert_tokens_to_ids(["▁t", "he", "▁", "<0x2E>"])
    assert ours.text(" the .") == HFLM(folder, device="cpu").tok_decode(tokens)


def test_overlapping_stops_cut_where_hf_cuts():
    from lm_eval.models.huggingface import HFLM

    arguments = CASES["gpt2"].model_args
    hf = HFLM(**arguments, device="cpu")
    stops = (["\n", ".\n"], [".\n", "\n"], ["hurs"], "day, F", ["Sat", "Sun"])
    prompts = ("Monday, Tuesday, Wednesday,", "I am done.\nI am done.\nI am")
    asked = [(prompt, {"until": until, "max_gen_toks": 8}) for until in stops for prompt in prompts]
    requests = [Instance("generate_until", {}, each, 0) for each in asked]
    with OvbatchLM(**arguments) as model:
        assert model.generate_until(requests) == hf.generate_until(requests)
