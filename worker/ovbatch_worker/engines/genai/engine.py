"""The engine for plain generation, on openvino-genai's continuous batching pipeline."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import openvino as ov
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

from ovbatch_core.domain.requests import Sampling
from ovbatch_worker.engines.base import Finished, LanguageTask, cache_too_small, is_greedy
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.genai.admission import Admission, Footprint
from ovbatch_worker.engines.genai.support import check_supported
from ovbatch_worker.engines.stopping import Completion, Vocabulary
from ovbatch_worker.models.prepared import PreparedModel

MAX_RUNNING = 256
# A hybrid gets room for one sequence's recurrent state with each so many tokens of cache.
TOKENS_PER_STATE = 512
_WARM_UP_PROMPT = (0,)


@dataclass(frozen=True)
class _Running:
    handle: GenerationHandle
    footprint: Footprint
    completion: Completion
    cached_tokens: int


class PipelineEngine:
    def __init__(
        self, model: PreparedModel, device: Device, vocabulary: Vocabulary, cache_tokens: int, step_tokens: int
    ) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._step_tokens = step_tokens
        self._block_size = device.pipeline_block_size
        scheduling = genai.SchedulerConfig()
        # Left at 0, the cache would grow without bound.
        scheduling.num_kv_blocks = math.ceil(cache_tokens / self._block_size)
        scheduling.max_num_batched_tokens = step_tokens
        # A recurrent state is saved only at intervals, which the admission's account of shared blocks does not know.
        scheduling.enable_prefix_caching = not model.state_values
        self._state_count: float = math.inf
        if model.state_values:
            self._state_count = scheduling.num_linear_attention_blocks = max(2, cache_tokens // TOKENS_PER_STATE)
        properties = device.language_properties(model)
        self._pipeline = genai.ContinuousBatchingPipeline(model.folder, scheduling, device.name, properties)
        self._admission = Admission(scheduling.num_kv_blocks)
        self._waiting: dict[LanguageTask, Footprint] = {}
        self._running: dict[LanguageTask, _Running] = {}
        self._request_ids = itertools.count()
        self._is_full = False
        # The first request allocates the cache. If that fails here, the caller can still retry with a smaller one.
        self._admission.remember(Footprint.of(_WARM_UP_PROMPT, 1, self._block_size).whole)
        self._pipeline.generate([ov.Tensor(np.array([_WARM_UP_PROMPT], np.int64))], [_config(Sampling(max_tokens=1))])

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def has_capacity(self) -> bool:
        queued = self._prefill_tokens_left() + sum(len(task.tokens) for task in self._waiting)
        return not self.is_busy or (not self._is_full and queued < 2 * self._step_tokens)

    def add(self, task: LanguageTask) -> None:
        check_supported(self._model, task)
        assert task.sampling is not None
        footprint = Footprint.of(task.tokens, task.sampling.max_tokens, self._block_size)
        if self._model.state_values:
            footprint = footprint.unshared()
        if footprint.blocks > self._admission.block_count:
            raise cache_too_small(task, (self._admission.block_count - 1) * self._block_size - 1)
        self._waiting[task] = footprint

    def cancel(self, task: LanguageTask) -> None:
        if self._waiting.pop(task, None) is None:
            running = self._running.pop(task)
            running.handle.cancel()
            self._admission.release(running.footprint)

    def step(self) -> Finished:
        finished: Finished = []
        self._admit()
        self._pipeline.step()
        for task, running in list(self._running.items()):
            self._collect(running)
            if running.completion.finish_reason:
                cached = running.cached_tokens
                computed = len(task.tokens) - cached + len(running.completion.tokens) - 1
                outcome = running.completion.outcome()
                outcome = replace(outcome, computed_tokens=computed, shared_tokens=cached, is_estimate=True)
                finished.append((task, outcome))
                self.cancel(task)
            elif task.on_progress and running.completion.tokens:
                task.on_progress(running.completion.progress())
        # The pipeline frees a cancelled request only at its next step.
        while not self._running and self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        return finished

    def _admit(self) -> None:
        """Admits little more than the next step can start, so that later requests find more in the cache."""
        budget = self._step_tokens - self._prefill_tokens_left() // 2
        self._is_full = False
        # Beside an urgent request no other prompt starts: it would make each of that request's steps a long one.
        has_urgent = any(task.is_urgent for task in itertools.chain(self._waiting, self._running))
        for task, footprint in [item for item in self._waiting.items() if item[0].is_urgent or not has_urgent]:
            if budget <= 0 and not task.is_urgent:
                return
            if self._admission.must_wait(footprint):
                continue
            limit = self._state_count if task.is_urgent else min(MAX_RUNNING, self._state_count - 1)
            if len(self._running) >= limit or not self._admission.has_room(footprint, is_urgent=task.is_urgent):
                self._is_full = True
                return
            assert task.sampling is not None
            completion = Completion(task.sampling, self._vocabulary.showing(task.shown_tokens))
            # Given text, the pipeline would put it into the chat template.
            prompt = ov.Tensor(np.array([task.tokens], np.int64))
            handle = self._pipeline.add_request(next(self._request_ids), prompt, _config(task.sampling))
            cached_tokens = self._admission.admit(self._waiting.pop(task)) * self._block_size
            self._running[task] = _Running(handle, footprint, completion, cached_tokens)
            budget -= len(task.tokens) - cached_tokens

    def _collect(self, running: _Running) -> None:
        completion, handle = running.completion, running.handle
        had_started = bool(completion.tokens)
        while handle.can_read():
            for output in handle.read().values():
                for token in output.generated_ids:
                    if completion.finish_reason is None:
                        completion.push(token)
        if completion.tokens and not had_started:
            self._admission.finish_prefill(running.footprint)
        if completion.finish_reason is None and (status := handle.get_status()) != genai.GenerationStatus.RUNNING:
            raise RuntimeError(f"the pipeline dropped a request with the status {status.name}")

    def _prefill_tokens_left(self) -> int:
        starting = ((task, running) for task, running in self._running.items() if not running.completion.tokens)
        return sum(len(task.tokens) - running.cached_tokens for task, running in starting)


def _config(sampling: Sampling) -> genai.GenerationConfig:
    """The pipeline trims stop strings by whole tokens and can miss them, so `Completion` does all stopping."""
    config = genai.GenerationConfig()
    config.max_new_tokens = sampling.max_tokens
    config.ignore_eos = True
    config.repetition_penalty = sampling.repetition_penalty
    if not is_greedy(sampling):
        config.do_sample = True
        config.rng_seed = sampling.seed
        config.temperature = sampling.temperature
        config.top_p = sampling.top_p
        config.min_p = sampling.min_p
        if sampling.top_k:
            config.top_k = sampling.top_k
    return config
