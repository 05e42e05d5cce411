"""lm-evaluation-harness's request call, on the backend that the variant names."""

import json
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance

from benchmarks.contenders import TOPICS, Row, Setup


class Contender(ExitStack):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._model, library = getattr(self, f"_load_{setup.variant}")(setup)
        self.version = f"lm-eval {version('lm-eval')}, {library} {version(library)}"

    def score(self, rows: list[Row], size: int | None) -> list[float]:
        if size:
            self._model.batch_size_per_gpu = size
        pairs = [(row["context"], choice) for row in rows for choice in row["choices"]]
        requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
        return [logprob for logprob, _ in self._model.loglikelihood(requests, disable_tqdm=True)]

    def label(self, rows: list[Row], size: int | None) -> list[str]:
        """The harness itself makes one pass for all choices of one token."""
        return [TOPICS[best] for best in np.reshape(self.score(rows, size), (len(rows), -1)).argmax(axis=1)]

    def _load_hf(self, setup: Setup) -> tuple[Any, str]:
        from lm_eval.models.huggingface import HFLM

        return HFLM(setup.model, device="cpu", dtype="bfloat16" if setup.precision == "half" else "float32"), "torch"

    def _load_openvino(self, setup: Setup) -> tuple[Any, str]:
        from lm_eval.models.optimum_lm import OptimumLM

        from benchmarks.contenders.stock_genai import exported, properties

        (config := setup.converted(f"properties-{setup.precision}.json")).write_text(json.dumps(properties(setup)))
        return OptimumLM(pretrained=str(exported(setup)), device="cpu", ov_config=str(config)), "optimum-intel"

    def _load_ovbatch(self, setup: Setup) -> tuple[Any, str]:
        from ovbatch.harness.lm import OvbatchLM

        return self.enter_context(OvbatchLM(setup.model, precision=setup.precision)), "ovbatch"

    def _load_rest(self, setup: Setup) -> tuple[Any, str]:
        from lm_eval.models.openai_completions import LocalCompletionsAPI

        from benchmarks.api import serving

        url = f"{self.enter_context(serving(setup.model)).url}/v1/completions"
        return LocalCompletionsAPI(url, model=setup.model, batch_size=16, num_concurrent=4), "ovbatch"
