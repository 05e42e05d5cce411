"""The stored reference values are still what the reference libraries give, and ovbatch agrees with them live."""

import pytest

from tests.peers.reference import live_reference
from tests.reference import stored_reference
from tests.reference.checks import check_embeddings, check_openai_rows, check_plain_rows
from tests.support.real_models import GPT2, MINILM, SMOLLM


def leaves(value):
    if isinstance(value, dict):
        return [leaf for name in sorted(value) for leaf in (name, *leaves(value[name]))]
    return [leaf for entry in value for leaf in leaves(entry)] if isinstance(value, list) else [value]


@pytest.mark.parametrize("model", [SMOLLM, GPT2, MINILM])
def test_live_values_are_the_stored_ones_and_ovbatchs(cli, model):
    live = live_reference(model)
    for value, stored in zip(leaves(live), leaves(stored_reference(model)), strict=True):
        assert value == (pytest.approx(stored, abs=5e-4, rel=1e-5) if isinstance(stored, float) else stored)
    for check in [check_embeddings] if model == MINILM else [check_openai_rows, check_plain_rows]:
        check(cli, model, live)
