import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbatch_core.domain.requests import Sampling
from ovbatch_worker.engines.language.sampler import Sampler, likeliest


@given(
    seed=st.integers(0, 999),
    spread=st.sampled_from([0.1, 1, 8]),
    top_p=st.sampled_from([0.05, 0.9, 0.999, 1]),
    top_k=st.sampled_from([0, 7]),
    min_p=st.sampled_from([0, 0.1]),
)
def test_the_candidates_are_those_of_a_full_sort(seed, spread, top_p, top_k, min_p):
    logits = np.random.default_rng(seed).normal(0, spread, 300).astype(np.float32)
    ranked = sorted(range(300), key=lambda token: -logits[token])[: top_k or None]
    weights = {token: np.exp(float(logits[token]) / 0.7) for token in ranked}
    kept = {}
    for token, weight in weights.items():
        is_enough = top_p < 1 and sum(kept.values()) >= top_p * sum(weights.values())
        if is_enough or weight < min_p * weights[ranked[0]]:
            break
        kept[token] = weight
    sampling = Sampling(max_tokens=1, temperature=0.7, top_p=top_p, top_k=top_k, min_p=min_p)
    found = dict(zip(*Sampler(sampling, ()).candidates(logits), strict=True))
    assert found == pytest.approx({token: weight / sum(kept.values()) for token, weight in kept.items()}, rel=1e-4)


@given(st.permutations(range(6)), st.integers(1, 7))
def test_the_likeliest_tokens_come_best_first(logits, count):
    expected = sorted(range(6), key=lambda token: -logits[token])[:count]
    assert likeliest(np.array(logits, np.float32), count).tolist() == expected
