"""Reads how a model makes an embedding of a text, or a score of a pair, from its sentence-transformers files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures.pooling import Dense, Step
from ovbatch_worker.models.sources.files import read_json

_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

# Each file's settings that are read below, or that cannot change a vector.
_KNOWN = {
    "model": {"prompts", "default_prompt_name", "truncate_dim", "__version__", "model_type", "similarity_fn_name"},
    "Transformer": {"max_seq_length", "do_lower_case", "query_length", "document_length"}
    | {"modality_config", "processing_kwargs", "unpad_inputs"},
    "Pooling": {*_POOLING_SWITCHES, "pooling_mode", "include_prompt"}
    | {"embedding_dimension", "word_embedding_dimension"},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual"},
    "Normalize": set(),
}
_KNOWN["CrossEncoder"] = _KNOWN["model"] | {"activation_fn"}
_KNOWN["classifier"] = {"max_seq_length", "do_lower_case", "unpad_inputs", "modality_config", "processing_kwargs"}
# Settings for which only these values are supported.
_AFTER_POOLING: Mapping[str, list[Any]] = {
    "module_input_name": ["sentence_embedding"],
    "module_output_name": ["sentence_embedding", None],
}
_SUPPORTED: dict[str, Mapping[str, list[Any]]] = {
    "Transformer": {
        "transformer_task": ["feature-extraction"],
        "module_output_name": ["token_embeddings"],
        "query_expansion": [None],
    },
    "classifier": {"transformer_task": ["sequence-classification"], "module_output_name": ["scores"]},
    "Dense": _AFTER_POOLING,
    "Normalize": _AFTER_POOLING,
}
_SUPPORTED_OUTPUT: Mapping[str, list[Any]] = {
    "method": ["forward"],
    "method_output_name": ["last_hidden_state"],
    "format": ["flat", "structured"],
}
_SUPPORTED_PROCESSING: Mapping[str, list[Any]] = {
    "padding": [True, "longest"],
    "truncation": [True, "longest_first"],
    "return_tensors": ["pt"],
    "add_special_tokens": [True],
}


@dataclass(frozen=True)
class EmbeddingConfig:
    pooling_modes: tuple[str, ...]
    steps: tuple[Step, ...]
    max_length: int | None
    lower_case: bool
    prompts: dict[str, str]
    default_prompt: str
    dimensions: int | None
    processing_length: int | None
    """The length in `processing_kwargs`, which overrules all others."""
    task_lengths: dict[str, int]
    chat: dict[str, Any] | None

    @property
    def fits_format_1(self) -> bool:
        """Whether it has none of the settings that the model cache's format 1 ignored."""
        return not (self.dimensions or self.processing_length or self.task_lengths or self.chat)


def read_embedding_config(folder: Path, warn: Callable[[str], None]) -> EmbeddingConfig:
    """Without such files a model gets mean pooling and nothing else, as in sentence-transformers."""
    settings_of = partial(_read_settings, folder, warn)
    modes: tuple[str, ...] = ("mean",)
    steps: list[Step] = []
    for module in read_json(folder / "modules.json", missing_ok=True):
        place = folder / module["path"]
        match kind := module["type"].rpartition(".")[2]:
            case "Transformer":
                pass
            case "Pooling":
                modes = _pooling_modes(settings_of(kind, place / "config.json"))
            case "Dense":
                steps.append(_dense(place, settings_of(kind, place / "config.json")))
            case "Normalize":
                settings_of(kind, place / "config.json")
                steps.append("normalize")
            case other:
                raise ModelError(
                    f"the model has a sentence-transformers module {other}; "
                    "use one made of Transformer, Pooling, Dense and Normalize"
                )
    body = settings_of("Transformer", _body_file(folder))
    overall = settings_of("model", folder / "config_sentence_transformers.json")
    chat = _chat(body)
    processing_length = _processing_length(body.get("processing_kwargs") or {}, has_chat=bool(chat), warn=warn)
    task_lengths = {task: length for task in ("query", "document") if (length := body.get(f"{task}_length"))}
    prompts = {name: text or "" for name, text in (overall.get("prompts") or {}).items()}
    prompts = prompts if any(prompts.values()) else {}
    if task_lengths or chat:
        # An empty prompt's name still chooses a length, and tells the template its task.
        prompts = {"query": "", "document": ""} | prompts
    return EmbeddingConfig(
        pooling_modes=modes,
        steps=tuple(steps),
        max_length=body.get("max_seq_length"),
        lower_case=body.get("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(overall.get("default_prompt_name", ""), ""),
        dimensions=overall.get("truncate_dim"),
        processing_length=processing_length,
        task_lengths={} if processing_length else task_lengths,
        chat=chat,
    )


class CrossEncoderConfig(NamedTuple):
    activation: str | None = None
    max_length: int | None = None
    lower_case: bool = False


def read_cross_encoder_config(folder: Path, warn: Callable[[str], None]) -> CrossEncoderConfig:
    """Like CrossEncoder, this leaves out the files that were saved for another kind of model."""
    modules, file = read_json(folder / "modules.json", missing_ok=True), folder / "config_sentence_transformers.json"
    if not modules or read_json(file, missing_ok=True).get("model_type") != "CrossEncoder":
        return CrossEncoderConfig()
    overall = _read_settings(folder, warn, "CrossEncoder", file)
    body = _read_settings(folder, warn, "classifier", _body_file(folder))
    stated = {
        "modules": [module["type"].rpartition(".")[2] for module in modules],
        "modality_config": list(body.get("modality_config") or ["text"]),
        "default_prompt_name": overall.get("default_prompt_name"),
    }
    plain: dict[str, list[Any]] = {
        "modules": [["Transformer"]],
        "modality_config": [["text"]],
        "default_prompt_name": [None],
    }
    _require_supported("", stated, plain)
    length = _processing_length(body.get("processing_kwargs") or {}, has_chat=False, warn=warn)
    return CrossEncoderConfig(
        overall.get("activation_fn"), length or body.get("max_seq_length"), body.get("do_lower_case", False)
    )


def logit_score_folder(folder: Path) -> Path | None:
    """A language model that reranks is saved with a module that names the two tokens to compare."""
    modules = read_json(folder / "modules.json", missing_ok=True)
    return next((folder / module["path"] for module in modules if module["type"].endswith(".LogitScore")), None)


def check_logit_score(folder: Path, tokenizer: Any) -> None:
    if place := logit_score_folder(folder):
        settings = read_json(place / "config.json")
        if [settings.get(f"{key}_token_id") for key in ("true", "false")] != tokenizer.convert_tokens_to_ids(
            ["yes", "no"]
        ):
            raise ModelError('the model reranks by other tokens than "yes" and "no", which ovbatch cannot; use another')


def _body_file(folder: Path) -> Path:
    return next(folder.glob("sentence_*_config.json"), folder / "sentence_bert_config.json")


def _read_settings(folder: Path, warn: Callable[[str], None], kind: str, path: Path) -> dict[str, Any]:
    if kind in ("Pooling", "Dense") and not path.exists():
        raise ModelError(f"the model lacks {path.parent.name}/{path.name}; copy or download it again")
    settings: dict[str, Any] = read_json(path, missing_ok=True)
    supported, file = _SUPPORTED.get(kind, {}), path.relative_to(folder)
    _require_supported(f"{file}: ", {key: settings[key] for key in supported if key in settings}, supported)
    for key in sorted(settings.keys() - _KNOWN[kind] - supported.keys()):
        warn(f'warning: ovbatch does not know "{key}" in {file}, so its answers may differ from the model\'s own')
    return settings


def _chat(body: dict[str, Any]) -> dict[str, Any] | None:
    """A model that takes messages gets every text as one."""
    modalities = body.get("modality_config") or {"text": {}}
    used = "message" if "message" in modalities else "text"
    if used not in modalities:
        raise ModelError("the model's modality_config has neither text nor message; use a text embedding model")
    stated = {"format": "auto", **modalities[used]} if used == "message" else modalities[used]
    _require_supported(f"modality_config.{used}.", stated, _SUPPORTED_OUTPUT)
    if used == "text":
        return None
    given = (body.get("processing_kwargs") or {}).get("chat_template") or {}
    arguments = {key: value for key, value in given.items() if key not in (*_SUPPORTED_PROCESSING, "max_length")}
    return {"format": stated["format"], "restore_suffix": arguments.pop("restore_suffix", True), "arguments": arguments}


def _processing_length(processing: dict[str, Any], *, has_chat: bool, warn: Callable[[str], None]) -> int | None:
    """Also refuses the tokenizer's other options, unless they ask for what is done anyway."""
    for group in sorted(processing.keys() - {"common", "text", "chat_template", "audio", "image", "video"}):
        warn(f'warning: ovbatch does not know "{group}" in processing_kwargs, and leaves it out')
    length = None
    # A later group overrules an earlier one, and sentence-transformers orders them differently for messages.
    for group in ("common", "text", "chat_template") if has_chat else ("text", "common"):
        options = dict(processing.get(group) or {})
        length = options.pop("max_length", length)
        if group == "chat_template":
            options = {key: value for key, value in options.items() if key in _SUPPORTED_PROCESSING}
        _require_supported(f"processing_kwargs.{group}.", options, _SUPPORTED_PROCESSING)
    return length


def _require_supported(place: str, settings: Mapping[str, Any], supported: Mapping[str, list[Any]]) -> None:
    for key, value in settings.items():
        if value not in supported.get(key, []):
            raise ModelError(f"the model sets {place}{key} to {value!r}, which ovbatch cannot follow; use another")


def _pooling_modes(settings: dict[str, Any]) -> tuple[str, ...]:
    if not settings.get("include_prompt", True):
        raise ModelError("the model leaves its prompt out of the pooling, which ovbatch cannot; use another")
    switched_on = [mode for switch, mode in _POOLING_SWITCHES.items() if settings.get(switch)]
    stated = settings.get("pooling_mode") or switched_on or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := set(modes) - set(_POOLING_SWITCHES.values()):
        raise ModelError(f"the model pools by {min(unknown)}, which ovbatch cannot; use another")
    return modes


def _dense(place: Path, settings: dict[str, Any]) -> Dense:
    weights = place / "model.safetensors"
    if not weights.exists():
        raise ModelError(f"{place.name} has no model.safetensors; save it again with sentence-transformers")
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    return Dense(weights, settings.get("bias", True), activation, settings.get("use_residual", False))
