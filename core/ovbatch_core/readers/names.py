"""The column names that mean something to a request, and the ones that were probably meant to."""

import difflib
import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from ovbatch_core.rows import generation, messages, plain_requests
from ovbatch_core.rows.shared_options import OPTIONS
from ovbatch_core.rows.values import shown

IDS = ("custom_id", "id")
INPUTS = tuple(dict.fromkeys(name for names in plain_requests.KINDS.values() for name in names))
TEXTS = (*IDS, "text", "prompt", "context", "continuation", "model")
OPENAI = ("method", "url", "body")

# Other tools' names for our options.
_OTHER_NAMES = {
    **dict.fromkeys(("max_new_tokens", "max_length", "max_output_tokens", "num_predict", "n_predict"), "max_tokens"),
    **dict.fromkeys(("max_gen_toks", "max_gen_len", "max_tokens_to_sample"), "max_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_strings", "stop_words", "until"), "stop"),
    **dict.fromkeys(("json_schema", "guided_json", "structured_outputs", "response_schema"), "response_format"),
    **dict.fromkeys(("guided_choice", "guided_regex", "guided_grammar", "guided_decoding"), "response_format"),
    **dict.fromkeys(("num_return_sequences", "candidate_count"), "n"),
    **dict.fromkeys(("temp", "do_sample"), "temperature"),
    **dict.fromkeys(("enable_thinking", "think"), "chat_template_kwargs"),
    **dict.fromkeys(("options", "parameters", "generation_config", "generation_kwargs"), "sampling_params"),
    **dict.fromkeys(("gen_kwargs", "inference_config", "extra_body"), "sampling_params"),
    "eos_token_id": "stop_token_ids",
    "prompt_logprobs": "echo",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
}
# What changes the answer in vLLM, SGLang, transformers, llama.cpp or Ollama, and has no counterpart here.
_OF_ANY_INPUT = {"add_special_tokens", "truncate_prompt_tokens", "lora_request", "lora_path", "adapter_id"}
_OF_GENERATION = {
    *("min_tokens", "min_new_tokens", "min_length", "bad_words", "bad_words_ids", "allowed_token_ids"),
    *("suppress_tokens", "logits_processors", "no_repeat_ngram_size", "grammar", "ebnf", "regex"),
    *("use_beam_search", "num_beams", "length_penalty", "typical_p", "top_a", "mirostat", "repeat_last_n"),
    *("skip_special_tokens", "include_stop_str_in_output", "chat_template", "documents"),
    *("image", "images", "multi_modal_data", "safe_prompt", *generation.REFUSED),
}
_OF_TEXTS = {
    **dict.fromkeys(("dimensions", "truncate_dim", "output_dimension"), "--dimensions"),
    **dict.fromkeys(("prompt_name", "input_type", "task_type"), "--prompt-name"),
}
_SEPARATORS = re.compile(r"[\s-]+")


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """The same for "Max Tokens ", "max-tokens" and "max_tokens"."""
    return _SEPARATORS.sub("_", name.strip(" \t\r\n\xa0\u200b\ufeff").casefold())


def likely(name: str, among: Collection[str]) -> str | None:
    by_folded = {folded(other): other for other in among}
    close = difflib.get_close_matches(folded(name)[:100], by_folded, n=1, cutoff=0.84)
    return by_folded[close[0]] if close else None


def doubts(names: Collection[str], inputs: Collection[str]) -> Iterator[str]:
    """What is likely a mistake among the columns that are only carried, in a row whose input is in `inputs`."""
    generates = any(name in inputs for name in ("prompt", *messages.FIELDS))
    for name in names:
        carried, key = f"the column {shown(name)} is only carried through", folded(name)
        if key == messages.SHAREGPT:
            yield f"{carried}; to answer it, pass --text-column {key} --kind chat"
        elif key in _OF_ANY_INPUT or (generates and key in _OF_GENERATION and name not in generation.REFUSED):
            yield f"{carried}; there is no such option"
        elif not generates:
            if "text" in inputs and key in _OF_TEXTS:
                yield f"{carried}; to set it for all rows, pass {_OF_TEXTS[key]}"
        elif key in ("system", "system_prompt"):
            yield f'{carried}; put it into "messages", or pass --system'
        elif meant := _OTHER_NAMES.get(key) or likely(name, OPTIONS):
            yield f'{carried}; did you mean the option "{meant}"?'
