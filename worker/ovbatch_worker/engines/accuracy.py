"""Measures how far a model's answers at one precision are from `exact`, or on one device from the CPU's."""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ovbatch_core.errors import ModelError, RowError
from ovbatch_worker.engines.base import EmbeddingTask, LanguageTask, Outcome, Task
from ovbatch_worker.engines.loader import ModelEngines, engine_kind

_TEXTS = (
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
    """The texts share only their first word, which makes the engine copy a cache block. Loading is not timed."""
    if engines.model.state_values:
        raise ModelError(
            f"a {engines.model.architecture} gives no logprobs, so neither a precision nor a GPU can be checked "
            "for it; run it with --device CPU"
        )
    _run(engines, _tasks(engines, ["Warm up."]))
    tasks = _tasks(engines, [f"Text {number}. {text}" for number, text in enumerate(_TEXTS * repeats)])
    started = time.perf_counter()
    outcomes = _run(engines, tasks)
    seconds = time.perf_counter() - started
    if engines.model.kind == "language":
        return Sample(np.array([score.logprob for outcome in outcomes for score in outcome.scores]), seconds)
    vectors = np.array([np.frombuffer(outcome.vector, "<f4") for outcome in outcomes], np.float64)
    return Sample(vectors.ravel() if engines.model.kind == "classifier" else vectors, seconds)


def check_against_cpu(engines: ModelEngines) -> None:
    """A GPU's driver can give wrong numbers with no error, so its first use of a model is compared with the CPU's."""
    model, device = engines.model, engines.device
    stamp = model.folder / f"checked-{hashlib.sha256(f'{device.identity} {model.precision}'.encode()).hexdigest()[:16]}"
    if stamp.exists():
        return
    expected = take_sample(ModelEngines(model, replace(device, name="CPU", cache_gb=None)))
    drift = take_sample(engines).drift_from(expected).max()
    allowed = _ALLOWED_DRIFT[model.kind][model.precision != "exact"]
    if not drift <= allowed:
        raise ModelError(
            f"{device.name} differs from the CPU by {drift:.3g} on this model, and {allowed:g} is allowed; "
            "update its driver, or pass --device CPU"
        )
    with suppress(OSError):
        stamp.touch()


def _tasks(engines: ModelEngines, texts: list[str]) -> list[Task]:
    tokenizer, model = engines.tokenizer, engines.model
    if model.kind != "language":
        return [EmbeddingTask(tuple(tokenizer.encode_to_embed(text)[0])) for text in texts]
    return [LanguageTask(tuple(tokenizer.encode(text))[: model.max_length], score_from=1) for text in texts]


def _run(engines: ModelEngines, tasks: list[Task]) -> list[Outcome]:
    engine, outcomes = engines.get(engine_kind(tasks[0])), {}
    for task in tasks:
        engine.add(task)
    while engine.is_busy:
        for task, outcome in engine.step():
            if isinstance(outcome, RowError):
                raise ModelError(f"on {engines.device.name} at {engines.model.precision}, {outcome.message}")
            outcomes[task] = outcome
    return [outcomes[task] for task in tasks]
