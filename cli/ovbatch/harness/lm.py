"""The harness's `LM` class: it makes the tokens that the `hf` backend would, and has jobs answer them."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from importlib.metadata import version
from itertools import islice
from typing import Any

import jinja2

# Importing lm_eval.models registers the built-in backends, which would never load once another had registered.
import lm_eval.models  # noqa: F401
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import model_registry
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ovbatch.harness.arguments import Arguments, read_arguments
from ovbatch.harness.generation import Generations
from ovbatch.harness.jobs import EvaluationJobs
from ovbatch.harness.model_info import ModelInfo, describe_local, describe_served
from ovbatch.harness.scoring import Pair, choice_rows, document_row, likelihoods
from ovbatch_core.domain.requests import Tokens
from ovbatch_core.domain.rows import LENGTHS
from ovbatch_core.errors import ModelError, UsageError
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.settings import Settings, read_settings

log = logging.getLogger(__name__)

NAME = "ovbatch"

exit_stack: ContextVar[ExitStack | None] = ContextVar("exit_stack", default=None)
"""Closes the backends that the harness makes by name, since it never closes or returns them."""


class OvbatchLM(TemplateLM):  # type: ignore[misc]
    """Use it in a `with` block. Until that ends without an error, the same requests resume the same jobs."""

    def __init__(self, pretrained: str | None = None, **model_args: Any) -> None:
        super().__init__()
        arguments = read_arguments(model_args | ({} if pretrained is None else {"pretrained": pretrained}))
        settings = read_settings()
        model = _model_info(arguments, settings)
        self.tokenizer, self.max_length = model.tokenizer, model.max_length
        self._arguments = arguments
        self._documents: list[Hashable] = []  # of the requests that are being scored
        self._generations = Generations(model, arguments.seed, arguments.think_end_token)
        self._prefix_text = self.tokenizer.decode(self.prefix_token_id)
        # The harness asks for a question's context once for each of its choices.
        self._encode = lru_cache(maxsize=8)(self.tokenizer.encode)
        self._jobs = EvaluationJobs(
            settings, arguments.model, arguments.precision, arguments.worker_options, model.fingerprint
        )
        if stack := exit_stack.get():
            stack.push(self)

    def __enter__(self) -> "OvbatchLM":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._jobs.close(is_delivered=error_type is None)

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id  # type: ignore[no-any-return]

    @property
    def prefix_token_id(self) -> int:
        for token in (self._arguments.prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return int(token)
        raise ModelError(f"{self._arguments.model} has no token that begins a text; name one with prefix_token_id")

    @property
    def tokenizer_name(self) -> str:
        return (self._arguments.tokenizer or self._arguments.model).replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to the `config` of its results."""
        return {
            "model_fingerprint": self._jobs.fingerprint,
            "model_precision": self._arguments.precision,
            "ovbatch_jobs": list(self._jobs.ids),
            "ovbatch_version": version("ovbatch"),
        }

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            # A chat template writes the first token itself.
            add_special_tokens = self._arguments.add_bos_token is not False and not string.startswith(self._prefix_text)
        return list(self._encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(f"{self._arguments.model} has no chat template; leave out --apply_chat_template")
        try:
            return self._render(chat_history, add_generation_prompt)
        except jinja2.TemplateError:
            log.warning("The chat template refused the messages, so the system message is left out.")
            return self._render([turn for turn in chat_history if turn["role"] != "system"], add_generation_prompt)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        if self._arguments.enable_thinking:
            raise UsageError("enable_thinking=True applies to generation, and these tasks score given answers")
        if any(request.args == ("", "") for request in requests):
            raise UsageError("a request has neither a context nor a continuation; check the task's documents")
        self._documents = [(request.task_name, request.doc_id) for request in requests]
        return list(super().loglikelihood(requests, disable_tqdm=True))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = True) -> list[float]:
        texts = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._score("loglikelihood_rolling", [window for windows in texts for window in windows]))
        return [sum(logprob for logprob, _ in islice(scores, len(windows))) for windows in texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = True) -> list[str]:
        prompts = [self._prompt(request.args[0]) for request in requests]
        rows = [self._generations.row(*asked) for asked in zip(prompts, (r.args[1] for r in requests), strict=True)]
        self._warn_of_truncation(prompts, [row["prompt"] for row in rows])
        return [self._generations.text(result["completion"]) for result in self._jobs.run("generate_until", rows)]

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = True
    ) -> list[tuple[float, bool]]:
        pairs = []
        for (before, text), context, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                place = f"the continuation {quote_value(text)} after {quote_value(before[-40:])}"
                raise UsageError(f"{place} has {len(continuation):,} tokens, and needs from 1 to {self.max_length:,}")
            pairs.append(Pair(tuple(context) or (self.prefix_token_id,), tuple(continuation)))
        fitted = [pair.truncated(self.max_length) for pair in pairs]
        self._warn_of_truncation(pairs, fitted)
        if self._arguments.precision == "auto":
            return self._score_by_document(fitted, [text for (_, text), _, _ in requests])
        return self._score("loglikelihood", fitted)

    def _score_by_document(self, pairs: Sequence[Pair], texts: Sequence[str]) -> list[tuple[float, bool]]:
        """A document whose requests make no one row has no margin that a worker could see, so it is scored exactly."""
        documents = defaultdict[Hashable, list[int]](list)
        for index, document in zip(range(len(pairs)), self._documents, strict=True):
            documents[document].append(index)
        rows = {
            tuple(indexes): row
            for indexes in documents.values()
            if (row := document_row([pairs[index] for index in indexes], [texts[index] for index in indexes]))
        }
        scores: dict[int, tuple[float, bool]] = {}
        for row_indexes, result in zip(rows, self._jobs.run("loglikelihood", list(rows.values())), strict=True):
            answers = zip(result["choice_logprobs"], result["choice_is_greedy"], strict=True)
            scores.update(zip(row_indexes, answers, strict=True))
        others = [index for index in range(len(pairs)) if index not in scores]
        scores.update(zip(others, self._score("loglikelihood-exact", [pairs[index] for index in others]), strict=True))
        return [scores[index] for index in range(len(pairs))]

    def _score(self, name: str, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        no_draft = {LENGTHS: None} if self._arguments.precision == "auto" else {}
        rows = [row | no_draft for row in choice_rows(pairs)]
        scores = likelihoods(rows, self._jobs.run(name, rows))
        return [scores[pair] for pair in pairs]

    def _windows(self, text: str) -> list[Pair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1)
        return [Pair(*map(tuple, make_disjoint_window(window))) for window in windows]

    def _prompt(self, text: str) -> Tokens:
        # Here `hf` looks for the tokenizer's own first token, where for scores it looks for the prefix token.
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        tokens = self.tok_encode(text, add_special_tokens=self._arguments.add_bos_token is not False and not has_bos)
        return tuple(tokens) or (self.prefix_token_id,)

    def _render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        arguments = self._arguments.template_arguments
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **ending, **arguments))

    def _warn_of_truncation(self, whole: Sequence[object], fitted: Sequence[object]) -> None:
        if count := sum(before != after for before, after in zip(whole, fitted, strict=True)):
            share = f"{count:,} of {len(whole):,} requests"
            log.warning("%s are cut from the left, to fit max_length=%d.", share, self.max_length)


def _model_info(arguments: Arguments, settings: Settings) -> ModelInfo:
    wanted = arguments.max_length
    if settings.broker_url or settings.url:
        model = describe_served(arguments.model, arguments.tokenizer_options)
    else:
        model = describe_local(arguments.model, arguments.precision, settings.model_cache, arguments.tokenizer_options)
        if wanted and wanted > model.max_length:
            raise UsageError(f"max_length is {wanted:,} and {arguments.model} takes {model.max_length:,}; lower it")
    return replace(model, max_length=wanted or model.max_length)


# A harness that reads entry points has registered it already.
if NAME not in model_registry:
    model_registry.register(NAME)(OvbatchLM)
