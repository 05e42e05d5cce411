"""Real models through the command, against the stored answers of the reference libraries."""

import pytest

from tests.models import GPT2, MINILM, SMOLLM
from tests.reference import stored_reference
from tests.reference.checks import check_embeddings, check_openai_rows, check_plain_rows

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
