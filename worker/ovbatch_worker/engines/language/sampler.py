"""Chooses the next token from the model's logits."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ovbatch_core.domain.requests import Sampling
from ovbatch_worker.engines.base import is_greedy

Floats = NDArray[np.float32]


def likeliest(logits: Floats, count: int) -> NDArray[np.intp]:
    """The `count` best tokens, best first."""
    if count == 1:
        return np.array([logits.argmax()])
    if count == 2 <= len(logits):  # several times as fast as partitioning
        first = logits.argmax()
        second = np.delete(logits, first).argmax()
        return np.array([first, second + (second >= first)])
    best = np.argpartition(logits, -count)[-count:] if count < len(logits) else np.arange(len(logits))
    return best[np.lexsort((best, -logits[best]))]


class Sampler:
    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._prompt = prompt
        self._random = np.random.default_rng(sampling.seed)

    def choose(self, logits: Floats, generated: Sequence[int], allowed: NDArray[np.bool_] | None = None) -> int:
        logits = self.adjusted(logits, generated)
        if allowed is None:
            return self._pick(logits)
        tokens = np.flatnonzero(allowed)
        # A forced token draws no random number, so a seed gives the same text whether or not it takes a step.
        return int(tokens[self._pick(logits[tokens]) if len(tokens) > 1 else 0])

    def _pick(self, logits: Floats) -> int:
        if is_greedy(self._sampling):
            return int(logits.argmax())
        tokens, probabilities = self.candidates(logits)
        return int(self._random.choice(tokens, p=probabilities))

    def adjusted(self, logits: Floats, generated: Sequence[int]) -> Floats:
        """Applies the repetition penalty as transformers defines it, then the rest as OpenAI does."""
        sampling = self._sampling
        if sampling.repetition_penalty == 1 and not sampling.adjusts_logits:
            return logits
        logits = logits.copy()
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.unique([*self._prompt, *generated])
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        if generated and (sampling.presence_penalty or sampling.frequency_penalty):
            seen, counts = np.unique(generated, return_counts=True)
            logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        return logits

    def candidates(self, logits: Floats) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens left by temperature, top_k, top_p and min_p, in transformers' order, with probabilities."""
        sampling = self._sampling
        tokens = likeliest(logits, sampling.top_k) if sampling.top_k else np.arange(len(logits))
        weights = np.exp((logits[tokens] - logits.max()).astype(np.float64) / sampling.temperature)
        kept = np.flatnonzero(weights >= sampling.min_p)
        if sampling.top_p < 1:
            # Sorting a whole vocabulary takes as long as a small model's step. The tokens below this bound
            # together weigh less than top_p leaves out.
            total = weights.sum()
            kept = kept[weights[kept] >= (1 - sampling.top_p) * total / len(weights)]
            kept = kept[np.argsort(-weights[kept], kind="stable")]
            kept = kept[np.cumsum(weights[kept]) - weights[kept] < sampling.top_p * total]
        return tokens[kept], weights[kept] / weights[kept].sum()
