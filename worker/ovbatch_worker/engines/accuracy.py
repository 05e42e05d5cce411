"""Measures how far a model's answers at one precision are from `exact`, or on one device from the CPU's."""

import hashlib
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from ovbatch_core.domain.requests import Sampling, Tokens
from ovbatch_core.errors import ModelError, RowError
from ovbatch_worker.engines.base import EmbeddingTask, LanguageTask, Outcome, Task
from ovbatch_worker.engines.loader import ModelEngines, engine_kind
from ovbatch_worker.models.prepared import PreparedModel

TEXTS = (
    "The river rose overnight, and by morning the lower field was a lake with fence posts standing in it.",
    "Question: A baker sells 14 loaves an hour for 6 hours. How many loaves is that?\nAnswer: 14 times 6 is 84.",
    "def mean(values):\n    if not values:\n        raise ValueError('empty')\n    return sum(values) / len(values)\n",
    "Plants take in carbon dioxide through small pores in their leaves, and lose water by the same way.",
    "Le train de nuit part à vingt-deux heures. Der Nachtzug fährt um zweiundzwanzig Uhr ab.",
    "Dear Ms Okoye, thank you for your letter of 3 March. We regret that the part is no longer made.",
    "In 1854 the town had two inns, a mill and no doctor; fifty years later it had a railway station.",
    "Stir the flour into the melted butter, then add the milk a little at a time until the sauce is smooth.",
)
# Half-precision kernels differ from device to device; a broken one is off by far more than this.
_ALLOWED_DRIFT = {
    "language": (0.01, 1.0),
    "classifier": (0.01, 1.0),
    "embedding": (1e-4, 0.01),
}  # at `exact`, and otherwise


@dataclass(frozen=True)
class Sample:
    """A model's answers to fixed texts: each token's logprob, each of a classifier's logits, or each text's vector."""

    values: NDArray[np.float64]
    seconds: float

    def drift_from(self, other: "Sample") -> NDArray[np.float64]:
        """The difference in each logprob or logit, or for each text one minus the cosine."""
        if self.values.ndim == 1:
            return np.abs(self.values - other.values)
        lengths = np.linalg.norm(self.values, axis=1) * np.linalg.norm(other.values, axis=1)
        return np.asarray(1 - (self.values * other.values).sum(axis=1) / lengths)


def take_sample(engines: ModelEngines, repeats: int = 1) -> Sample:
    """Loading is not timed."""
    _refuse_hybrid(engines.model)
    run_tasks(engines, _tasks(engines, ["Warm up."]))
    tasks = _tasks(engines, _numbered(TEXTS * repeats))
    started = time.perf_counter()
    outcomes = run_tasks(engines, tasks)
    return _sample(engines.model, outcomes, time.perf_counter() - started)


def check_against_cpu(engines: ModelEngines) -> None:
    """A GPU's driver can give wrong numbers with no error, so its first use of a model is compared with the CPU's."""
    model, device = engines.model, engines.device
    stamp = model.folder / f"checked-{hashlib.sha256(f'{device.identity} {model.precision}'.encode()).hexdigest()[:16]}"
    if stamp.exists():
        return
    _refuse_hybrid(model)
    tasks = _tasks(engines, _numbered(TEXTS))
    if model.kind == "language":
        tasks.append(_long_generation(engines))
    # The CPU's engine is dropped before the GPU's loads, since an integrated GPU takes the same memory.
    expected = run_tasks(cpu_engines(engines), tasks)
    drift = largest_drift(cpu_engines(engines), tasks, expected, run_tasks(engines, tasks))
    if not drift <= allowed_drift(model):
        raise ModelError(
            f"{device.name} differs from the CPU by {drift:.3g} on this model, and {allowed_drift(model):g} is "
            "allowed; update its driver, or pass --device CPU; `ovbatch selftest` writes a report"
        )
    with suppress(OSError):
        stamp.touch()


def cpu_engines(engines: ModelEngines) -> ModelEngines:
    """The same model, at the same precision."""
    return ModelEngines(engines.model, replace(engines.device, name="CPU", cache_gb=None))


def allowed_drift(model: PreparedModel) -> float:
    return _ALLOWED_DRIFT[model.kind][model.precision != "exact"]


def largest_drift(
    cpu: ModelEngines, tasks: Sequence[Task], expected: Sequence[Outcome], outcomes: Sequence[Outcome]
) -> float:
    """Of any logprob or logit from the CPU's, or one minus the least cosine of two embeddings."""
    return float(np.max([_drift(cpu, *each) for each in zip(tasks, expected, outcomes, strict=True)]))


def _drift(cpu: ModelEngines, task: Task, expected: Outcome, outcome: Outcome) -> float:
    if isinstance(task, EmbeddingTask):
        return float(_sample(cpu.model, [outcome]).drift_from(_sample(cpu.model, [expected])).max())
    # Two texts can be compared only as far as they are the same.
    scores = takewhile(lambda pair: pair[0].token == pair[1].token, zip(expected.scores, outcome.scores, strict=False))
    drifts = [abs(one.logprob - other.logprob) for one, other in scores]
    if outcome.generated != expected.generated:
        drifts.append(_gap_at_first_difference(cpu, task.tokens, expected.generated, outcome.generated))
    elif [score.token for score in outcome.scores] != [score.token for score in expected.scores]:
        return math.inf
    return float(np.max(drifts, initial=0))


def _gap_at_first_difference(cpu: ModelEngines, prompt: Tokens, one: Tokens, other: Tokens) -> float:
    """Rounding may change a greedy choice, but only between two tokens that are about as likely."""
    index = next((index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)
    if index is None or cpu.model.state_values:
        return math.inf
    tasks = [LanguageTask(prompt + text[: index + 1], score_from=len(prompt) + index) for text in (one, other)]
    first, second = (outcome.scores[0].logprob for outcome in run_tasks(cpu, tasks))
    return abs(first - second)


def _long_generation(engines: ModelEngines) -> LanguageTask:
    """A GPU has kernels of their own for decoding, and for attending to more than 256 tokens."""
    sampling = Sampling(max_tokens=4, ignore_eos=True, logprobs=0, seed=0)
    tokens = tuple(engines.tokenizer.encode(" ".join(TEXTS * 2)))
    return LanguageTask(tokens[: min(engines.model.max_length, 300) - sampling.max_tokens], sampling=sampling)


def _refuse_hybrid(model: PreparedModel) -> None:
    if model.state_values:
        raise ModelError(
            f"a {model.architecture} gives no logprobs, so neither a precision nor a GPU can be checked "
            "for it; run it with --device CPU"
        )


def _sample(model: PreparedModel, outcomes: Sequence[Outcome], seconds: float = 0) -> Sample:
    if model.kind == "language":
        return Sample(np.array([score.logprob for outcome in outcomes for score in outcome.scores]), seconds)
    vectors = np.array([np.frombuffer(outcome.vector, "<f4") for outcome in outcomes], np.float64)
    return Sample(vectors.ravel() if model.kind == "classifier" else vectors, seconds)


def _numbered(texts: Sequence[str]) -> list[str]:
    """They share only their first word, which makes the engine copy a cache block."""
    return [f"Text {number}. {text}" for number, text in enumerate(texts)]


def _tasks(engines: ModelEngines, texts: list[str]) -> list[Task]:
    tokenizer, model = engines.tokenizer, engines.model
    if model.kind != "language":
        return [EmbeddingTask(tuple(tokenizer.encode_to_embed(text)[0])) for text in texts]
    return [LanguageTask(tuple(tokenizer.encode(text))[: model.max_length], score_from=1) for text in texts]


def run_tasks(engines: ModelEngines, tasks: Sequence[Task]) -> list[Outcome]:
    """All together, on the engine that suits the first."""
    engine, outcomes = engines.get(engine_kind(tasks[0])), {}
    for task in tasks:
        engine.add(task)
    while engine.is_busy:
        for task, outcome in engine.step():
            if isinstance(outcome, RowError):
                raise ModelError(f"on {engines.device.name} at {engines.model.precision}, {outcome.message}")
            outcomes[task] = outcome
    return [outcomes[task] for task in tasks]
