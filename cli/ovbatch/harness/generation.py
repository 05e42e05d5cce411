"""The harness's generation requests as rows, and their completions as the text that `hf` would return."""

import logging
from itertools import count
from typing import Any

from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from ovbatch.harness.model_info import ModelInfo
from ovbatch_core.domain.requests import Tokens
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import UsageError

log = logging.getLogger(__name__)

MAX_GEN_TOKS = 256

# With the values that transformers takes when neither the task nor the model names one.
_SUPPORTED = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# Options of transformers that are not supported, each with the value that turns it off.
_NEUTRAL = {
    "bad_words_ids": None,
    "length_penalty": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "suppress_tokens": None,
    "typical_p": 1,
}


class Generations:
    def __init__(self, model: ModelInfo, seed: int | None, think_end_token: str | int | None) -> None:
        self._tokenizer = model.tokenizer
        self._max_length = model.max_length
        stated = {name: value for name, value in model.generation_config.items() if value is not None}
        self._defaults = {name: stated.get(name, value) for name, value in _SUPPORTED.items()}
        if ignored := [name for name, value in _NEUTRAL.items() if stated.get(name, value) != value]:
            log.warning("The model's generation_config.json sets %s, which ovbatch leaves out.", ", ".join(ignored))
        # Repeats of one request must differ, and a resumed evaluation must make the rows that it made before.
        self._seeds = None if seed is None else count(seed << 32)
        self._think_end = self._as_text(think_end_token)

    def row(self, prompt: Tokens, gen_kwargs: dict[str, Any]) -> Fields:
        """The prompt is cut from the left, to leave room for the answer."""
        asked = {name: value for name, value in gen_kwargs.items() if value is not None}
        options = dict(normalize_gen_kwargs(asked, MAX_GEN_TOKS))
        stops = handle_stop_sequences(options.pop("until"), eos=self._tokenizer.eos_token)
        max_tokens = options.pop("max_gen_toks")
        if max_tokens >= self._max_length:
            lengths = f"max_gen_toks is {max_tokens:,} and max_length is {self._max_length:,}"
            raise UsageError(f"{lengths}, which leaves no room for a prompt; lower it with --gen_kwargs max_gen_toks=N")
        prompt = prompt[-(self._max_length - max_tokens) :]
        if "max_length" in options:
            max_tokens = max(min(options.pop("max_length"), self._max_length) - len(prompt), 0)
        return {"prompt": prompt, "max_tokens": max_tokens, "stop": _effective_stops(stops), **self._sampling(options)}

    def text(self, completion: str) -> str:
        # `hf` decodes the new tokens as a text of their own, and SentencePiece drops a text's first space.
        if self._tokenizer.convert_tokens_to_string(["▁a"]) == "a":
            completion = completion.removeprefix(" ")
        if self._tokenizer.clean_up_tokenization_spaces:
            completion = self._tokenizer.clean_up_tokenization(completion)
        return str(postprocess_generated_text(completion, stop=None, think_end_token=self._think_end))

    def _sampling(self, options: dict[str, Any]) -> Fields:
        is_sampled, temperature = options.pop("do_sample"), options.pop("temperature", 1.0)
        chosen = {name: options.pop(name, value) for name, value in self._defaults.items()}
        for name, value in options.items():
            if value != _NEUTRAL.get(name):
                supported = ", ".join(["until", "max_gen_toks", "do_sample", "temperature", *_SUPPORTED])
                raise UsageError(f"the generation option {name}={value!r} is not supported; these are: {supported}")
        if not is_sampled:
            return {"temperature": 0, "repetition_penalty": chosen["repetition_penalty"]}
        return {"temperature": temperature, "seed": next(self._seeds) if self._seeds else None, **chosen}

    def _as_text(self, token: str | int | None) -> str | None:
        if token is None or not str(token).isdigit():
            return None if token is None else str(token)
        text = str(self._tokenizer.decode([int(token)], skip_special_tokens=True))
        if not text:
            raise UsageError(f"think_end_token={token} is a special token or none, so no completion shows it")
        return text


def _effective_stops(stops: list[str]) -> list[str]:
    """`hf` cuts at each stop in turn, so a stop that contains an earlier one has no effect."""
    stops = list(filter(None, stops))
    return [stop for index, stop in enumerate(stops) if not any(earlier in stop for earlier in stops[:index])]
