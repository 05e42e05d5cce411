"""Real models through the command, against the stored answers of the reference libraries."""

import numpy as np
import pytest

from tests.reference import cases, stored_reference
from tests.reference.checks import GREEDY, check_embeddings, check_openai_rows, check_plain_rows
from tests.support.real_models import GPT2, MINILM, SMOLLM

# Four blocks of 32 tokens, where the cases' distinct prefixes fill dozens.
FOUR_BLOCKS_GB = {SMOLLM: 0.0058, GPT2: 0.0094}


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
@pytest.mark.parametrize("evicting", [False, True], ids=["roomy", "evicting"])
def test_openai_rows_of_all_kinds_in_one_job(cli, model, evicting):
    flags = ["--cache-gb", FOUR_BLOCKS_GB[model]] * evicting
    check_openai_rows(cli, model, stored_reference(model), *flags)


def test_plain_rows_with_a_text_longer_than_the_context(cli):
    check_plain_rows(cli, GPT2, stored_reference(GPT2))


def test_plain_rows_in_a_cache_that_evicts(cli):
    flags = ["--cache-gb", FOUR_BLOCKS_GB[SMOLLM]]
    check_plain_rows(cli, SMOLLM, stored_reference(SMOLLM), *flags, with_long_text=False)


def test_embeddings(cli):
    check_embeddings(cli, MINILM, stored_reference(MINILM))


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_the_penalty_cases_can_tell_a_penalty_from_none(model):
    reference = stored_reference(model)
    changed = [case["text"] != reference["unpenalised"]["text"] for case in reference["penalised"]]
    assert sum(changed) >= 3


def test_half_precision_stays_near_the_reference_in_every_engine(cli):
    """Where the processor has no 16-bit arithmetic, `half` computes in float32."""
    reference = stored_reference(SMOLLM)
    pairs = [{"context": context, "continuation": continuation} for context, continuation in cases.PAIRS]
    completion, *scores = cli.run([{"prompt": "1, 2, 3, 4,", **GREEDY}, *pairs], SMOLLM, "--precision", "half")
    assert completion["completion"] == reference["completions"][cases.PROMPTS.index("1, 2, 3, 4,")]["text"]
    for score, (logprob, _) in zip(scores, reference["pairs"], strict=True):
        assert score["logprob"] == pytest.approx(logprob, abs=0.2 * score["scored_tokens"])
    results = cli.run([{"text": text} for text in cases.TO_EMBED], MINILM, "--precision", "half")
    for result, expected in zip(results, stored_reference(MINILM)["vectors"], strict=True):
        assert np.dot(result["embedding"], expected) > 0.999
