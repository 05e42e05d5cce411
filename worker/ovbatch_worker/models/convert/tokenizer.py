"""Converts a model's tokenizer into files that load without transformers, and checks the tokens that it gives."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import cached_file

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.sources.files import TOKENIZER_FILES
from ovbatch_worker.models.tokenizer import BACKEND_FILE, SETTINGS_FILE

_SAMPLES = (
    "The keeper's diary says that it RAINED, and we'll see why.",
    "In 1987 he counted 1234567 ships (or 3.14159 a day).",
    "def add(a, b):\n\treturn a + b\n\nprint(add(x_1, y))",
    "Grüße aus 東京, привет, naïve café 🦀",
)
# Normalising changes none of these, so any vocabulary with Latin letters gives them back.
_PLAIN_SAMPLES = ("the cat sat on the mat", "a quick brown fox jumps over the lazy dog")


def read_tokenizer(
    name: str, source: Path, warn: Callable[[str], None], *, trust_remote_code: bool
) -> tuple[Any, bool]:
    """`load_tokenizer`, which refuses one that is missing, slow or lossy."""
    # Given no vocabulary, transformers makes up an empty one without a word of warning.
    vocabularies = {path.name for path in source.iterdir() if TOKENIZER_FILES.fullmatch(path.name)}
    if not vocabularies - {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}:
        raise ModelError(f"{name} has no tokenizer; save it there with tokenizer.save_pretrained")
    tokenizer, is_corrected = load_tokenizer(source, trust_remote_code=trust_remote_code)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"{name} has a tokenizer that runs in Python only; give it a tokenizer.json")
    check_round_trip(name, tokenizer.backend_tokenizer, warn)
    return tokenizer, is_corrected


def load_tokenizer(source: str | Path, *, revision: str | None = None, **options: Any) -> tuple[Any, bool]:
    """The tokenizer, and whether it follows tokenizer.json where transformers would not.

    transformers keeps only the vocabulary of tokenizer.json, and takes the steps around it from the class that
    tokenizer_config.json names. Many BPE models name a class whose steps are not theirs.
    """
    chosen = AutoTokenizer.from_pretrained(source, revision=revision, **options)
    path = cached_file(source, "tokenizer.json", revision=revision, _raise_exceptions_for_missing_entries=False)
    if not path or not hasattr(chosen, "backend_tokenizer") or type(chosen) is PreTrainedTokenizerFast:
        return chosen, False
    stated = tokenizers.Tokenizer.from_file(path)
    if not isinstance(stated.model, tokenizers.models.BPE) or same_tokens(stated, chosen.backend_tokenizer):
        return chosen, False
    # The class may be all that names the first and the last token, but it also makes up some that do not exist.
    named = {role: text for role, text in chosen.special_tokens_map.items() if stated.token_to_id(text) is not None}
    return PreTrainedTokenizerFast.from_pretrained(source, revision=revision, **named, **options), True


def write_tokenizer(tokenizer: Any, folder: Path, *, lower_case: bool) -> None:
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    for part in _parts(backend["post_processor"]):
        if "trim_offsets" in part:
            part["trim_offsets"] = False
    if lower_case:
        steps = [{"type": "Lowercase"}, backend["normalizer"]]
        backend["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
    (folder / BACKEND_FILE).write_text(json.dumps(backend))

    decoder = tokenizer.backend_tokenizer.decoder
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    settings = {
        "prefix_token": eos if bos is None else bos,
        "named_tokens": tokenizer.special_tokens_map,
        "chat_template": tokenizer.chat_template or None,
        "truncation_side": tokenizer.truncation_side,
        "split_special_tokens": tokenizer.split_special_tokens,
        "decoders": [part["type"] for part in _parts(backend["decoder"])],
        "adds_leading_space": bool(decoder and decoder.decode(["▁a", "▁a"]) == "a a"),
    }
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))


def same_tokens(one: tokenizers.Tokenizer, other: tokenizers.Tokenizer) -> bool:
    """Whether both give the same tokens for ordinary text."""
    try:
        return all(_after_first_word(one, text) == _after_first_word(other, text) for text in _SAMPLES)
    except Exception:  # what tokenizers raises for an unknown piece when its vocabulary has no token for those
        return False


def check_round_trip(name: str, backend: tokenizers.Tokenizer, warn: Callable[[str], None]) -> None:
    """Refuses a tokenizer that loses a part of a text. It may normalise the text, and mark what it does not know."""
    is_lossless = isinstance(backend.decoder, tokenizers.decoders.ByteLevel) and backend.normalizer is None
    for text in (*_PLAIN_SAMPLES, *_SAMPLES) if is_lossless else _PLAIN_SAMPLES:
        tokens = _encode(backend, text)
        decoded = backend.decode(tokens)
        has_unknown = decoded != backend.decode(tokens, skip_special_tokens=False)
        # With no decoder, tokens are joined by spaces and keep their marks, such as "##".
        ignored = "^ | $" if backend.decoder else "[^a-z]"
        if has_unknown or re.sub(ignored, "", decoded) == re.sub(ignored, "", text):
            continue
        loss = f"the tokenizer of {name} turns {text!r} into {decoded!r}"
        if text in _PLAIN_SAMPLES:
            raise ModelError(f"{loss}; check its tokenizer.json, and the tokenizer_class in its tokenizer_config.json")
        # A vocabulary that was trained on little text has only the bytes that it saw.
        warn(f"warning: {loss}")


def _after_first_word(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    """tokenizer_config.json decides whether a space goes before the first word."""
    return _encode(backend, f"a {text}")[len(_encode(backend, "a")) :]


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # tokenizer.json may hold the lengths of a training run, which transformers also ignores.
    backend.no_padding()
    backend.no_truncation()
    return list(backend.encode(text, add_special_tokens=False).ids)


def _parts(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A component of tokenizer.json and, where it is a sequence, all those inside it."""
    if component:
        yield component
        for part in component.get("processors") or component.get("decoders") or []:
            yield from _parts(part)
