"""Writes a model's tokenizer, as transformers loads it, in a form that loads without transformers."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tokenizers

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.convert.tokenizer_loading import check_round_trip, load_tokenizer
from ovbatch_worker.models.sources.files import TOKENIZER_FILES
from ovbatch_worker.models.tokenizer import BACKEND_FILE, SETTINGS_FILE


def read_tokenizer(
    name: str, source: Path, warn: Callable[[str], None], *, trust_remote_code: bool
) -> tuple[Any, bool]:
    """The tokenizer, and whether transformers' own choice had to be set aside."""
    # Given no vocabulary, transformers makes up an empty one without a word of warning.
    vocabularies = {path.name for path in source.iterdir() if TOKENIZER_FILES.fullmatch(path.name)}
    if not vocabularies - {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}:
        raise ModelError(f"{name} has no tokenizer; save it there with tokenizer.save_pretrained")
    tokenizer, is_corrected = load_tokenizer(source, trust_remote_code=trust_remote_code)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(f"{name} has a tokenizer that runs in Python only; give it a tokenizer.json")
    check_round_trip(name, tokenizer.backend_tokenizer, warn)
    return tokenizer, is_corrected


def write_tokenizer(tokenizer: Any, folder: Path, *, lower_case: bool = False) -> None:
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    for part in _parts(backend["post_processor"]):
        if "trim_offsets" in part:
            part["trim_offsets"] = False
    if lower_case:
        steps = [{"type": "Lowercase"}, backend["normalizer"]]
        backend["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
    (folder / BACKEND_FILE).write_text(json.dumps(backend))

    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    settings = {
        "prefix_token": eos if bos is None else bos,
        "named_tokens": tokenizer.special_tokens_map,
        "chat_template": tokenizer.chat_template or None,
        "truncation_side": tokenizer.truncation_side,
        "split_special_tokens": tokenizer.split_special_tokens,
        "decoders": [part["type"] for part in _parts(backend["decoder"])],
        "adds_leading_space": _strips_first_space(tokenizer.backend_tokenizer),
    }
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2))


def _strips_first_space(backend: tokenizers.Tokenizer) -> bool:
    return bool(backend.decoder and backend.decoder.decode(["▁a", "▁a"]) == "a a")


def _parts(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A component of tokenizer.json and, where it is a sequence, all those inside it."""
    if component:
        yield component
        for part in component.get("processors") or component.get("decoders") or []:
            yield from _parts(part)
