"""Reads how a model makes one embedding of a text's hidden states, from its sentence-transformers files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.layout import read_json

_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pool:
    modes: tuple[str, ...]


@dataclass(frozen=True)
class Dense:
    weights: Path
    bias: bool
    activation: str
    residual: bool


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True)
class Recipe:
    pool: Pool
    steps: tuple[Dense | Normalize, ...]
    max_length: int | None
    lower_case: bool
    prompts: dict[str, str]
    default_prompt: str


def read_recipe(folder: Path) -> Recipe:
    """Without such files a model gets mean pooling and nothing else, as in sentence-transformers."""
    pool, steps = Pool(("mean",)), list[Dense | Normalize]()
    for module in _read(folder / "modules.json"):
        place = folder / module["path"]
        match module["type"].rpartition(".")[2]:
            case "Transformer":
                pass
            case "Pooling":
                pool = _pool(_read(place / "config.json", required=True))
            case "Dense":
                steps.append(_dense(place))
            case "Normalize":
                steps.append(Normalize())
            case other:
                raise ModelError(
                    f"the model has a sentence-transformers module {other}; "
                    "use one made of Transformer, Pooling, Dense and Normalize"
                )
    body = _read(next(folder.glob("sentence_*_config.json"), folder / "sentence_bert_config.json"))
    whole = _read(folder / "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in (whole.get("prompts") or {}).items()}
    return Recipe(
        pool=pool,
        steps=tuple(steps),
        max_length=body.get("max_seq_length"),
        lower_case=body.get("do_lower_case", False),
        prompts=prompts if any(prompts.values()) else {},
        default_prompt=prompts.get(whole.get("default_prompt_name"), ""),
    )


def _pool(settings: dict[str, Any]) -> Pool:
    if not settings.get("include_prompt", True):
        raise ModelError("the model leaves its prompt out of the pooling, which ovbatch cannot; use another")
    switched_on = [mode for switch, mode in _POOLING_SWITCHES.items() if settings.get(switch)]
    stated = settings.get("pooling_mode") or switched_on or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := set(modes) - set(_POOLING_SWITCHES.values()):
        raise ModelError(f"the model pools by {min(unknown)}, which ovbatch cannot; use another")
    return Pool(modes)


def _dense(place: Path) -> Dense:
    settings, weights = _read(place / "config.json", required=True), place / "model.safetensors"
    if not weights.exists():
        raise ModelError(f"{place.name} has no model.safetensors; save it again with sentence-transformers")
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    return Dense(weights, settings.get("bias", True), activation, settings.get("use_residual", False))


def _read(path: Path, *, required: bool = False) -> Any:
    if path.exists():
        return read_json(path)
    if required:
        raise ModelError(f"the model lacks {path.parent.name}/{path.name}; copy or download it again")
    return {}
