"""Turns a model's source files into a folder that the engines load, by the quickest route that is right."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import openvino as ov
import tokenizers

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures import bert, gpt2, llama
from ovbatch_worker.models.architectures.layers import Config
from ovbatch_worker.models.architectures.pooling import with_pooling
from ovbatch_worker.models.architectures.weights import Unsupported, Weights, checkpoint_files
from ovbatch_worker.models.convert import config as facts
from ovbatch_worker.models.convert import tokenizer as tokenizer_files
from ovbatch_worker.models.convert.genai_files import write_pipeline_files
from ovbatch_worker.models.convert.lora import merge_adapter
from ovbatch_worker.models.convert.optimum import export
from ovbatch_worker.models.convert.paged_attention import servable_length
from ovbatch_worker.models.convert.save import narrow_weights, save_graph
from ovbatch_worker.models.convert.sentence_transformers import Recipe, read_recipe
from ovbatch_worker.models.convert.tokenizer_loading import agree
from ovbatch_worker.models.prepared import GRAPH_FILE, LARGE_PARAMETER_COUNT, Kind, PreparedModel
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import ADAPTER_CONFIG
from ovbatch_worker.models.tokenizer import BACKEND_FILE

_BUILDERS: dict[str, Callable[[Config, Weights, Kind], ov.Model]] = {
    **dict.fromkeys(llama.FAMILY, llama.build),
    "gpt2": gpt2.build,
    "bert": bert.build,
}


class _Settings(NamedTuple):
    config: Config
    kind: Kind
    recipe: Recipe | None
    tokenizer: Any
    is_tokenizer_corrected: bool


def convert(
    name: str,
    files: dict[str, Path],
    fingerprint: str,
    folder: Path,
    progress: Progress,
    *,
    trust_remote_code: bool,
    replaces_wrong: bool,
) -> None:
    """A model that the cache's format 1 gets wrong has a fingerprint of its own, so that their answers never mix."""
    with TemporaryDirectory(dir=folder) as scratch:
        source = _gathered(files, Path(scratch) / "source")
        if ADAPTER_CONFIG in files:
            merge_adapter(name, source, progress)
        config, kind, recipe, tokenizer, is_corrected = _settings(name, source, progress, trust_remote_code)
        if is_corrected:
            progress.note("transformers would give other tokens than its tokenizer.json does, so the file is followed")
        if replaces_wrong or is_corrected or (recipe and not recipe.is_plain):
            fingerprint = hashlib.sha256(f"{fingerprint} corrected".encode()).hexdigest()[: len(fingerprint)]
        task_lengths = recipe.task_lengths if recipe else {}

        graph = _graph(name, source, config, kind, progress, trust_remote_code)
        max_length = facts.max_length(config, tokenizer, recipe)
        if recipe:
            graph = with_pooling(graph, recipe)
        else:
            max_length = servable_length(name, graph, config, max_length)

        model = PreparedModel(
            folder=folder,
            fingerprint=fingerprint,
            precision="exact",
            kind=kind,
            architecture=config.model_type,
            max_length=max_length,
            vocabulary_size=config.vocab_size,
            end_tokens=facts.end_tokens(config, tokenizer, source),
            kv_values_per_token=facts.kv_values_per_token(graph),
            parameter_count=facts.parameter_count(graph),
            width=graph.output().partial_shape[1].get_length() if recipe else config.hidden_size,
            prompts=recipe.prompts if recipe else {},
            default_prompt=recipe.default_prompt if recipe else "",
            task_lengths={task: min(length, facts.positions(config)) for task, length in task_lengths.items()},
            chat=recipe.chat if recipe else None,
        )
        progress.begin("saving")
        model.save()
        save_graph(graph, folder, stays_narrow=model.parameter_count >= LARGE_PARAMETER_COUNT)
        shutil.copyfile(source / "config.json", folder / "config.json")
        tokenizer_files.write_tokenizer(tokenizer, folder, lower_case=bool(recipe and recipe.lower_case))
        if kind == "language":
            write_pipeline_files(model)


def is_right(name: str, files: dict[str, Path], folder: Path, progress: Progress, *, trust_remote_code: bool) -> bool:
    """Whether a `folder` of format 1, which trusted transformers and skipped some settings, is what `files` mean."""
    with TemporaryDirectory() as scratch:
        settings = _settings(name, _gathered(files, Path(scratch)), progress, trust_remote_code)
        if settings.recipe and not settings.recipe.is_plain:
            return False
        lower_case = bool(settings.recipe and settings.recipe.lower_case)
        (fresh := Path(scratch) / "prepared").mkdir()
        tokenizer_files.write_tokenizer(settings.tokenizer, fresh, lower_case=lower_case)
        return agree(*(tokenizers.Tokenizer.from_file(str(each / BACKEND_FILE)) for each in (fresh, folder)))


def _settings(name: str, source: Path, progress: Progress, trust_remote_code: bool) -> _Settings:
    config = facts.load_config(name, source, trust_remote_code=trust_remote_code)
    kind = facts.kind_of(name, config, source)
    recipe = read_recipe(source, progress.note) if kind == "embedding" else None
    if recipe and not (source / "modules.json").exists():
        progress.note("it has no sentence-transformers files, so an embedding is the mean of its tokens")
    tokenizer, is_corrected = tokenizer_files.read_tokenizer(
        name, source, progress.note, trust_remote_code=trust_remote_code
    )
    if recipe and recipe.chat and not tokenizer.chat_template:
        raise ModelError(f"{name} has message in its modality_config and no chat template; download it again")
    return _Settings(config, kind, recipe, tokenizer, is_corrected)


def _gathered(files: dict[str, Path], folder: Path) -> Path:
    """The libraries want one folder, and the files may lie in several."""
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path)
    return folder


def _graph(
    name: str, source: Path, config: Config, kind: Kind, progress: Progress, trust_remote_code: bool
) -> ov.Model:
    if (source / GRAPH_FILE).exists():
        return ov.Core().read_model(source / GRAPH_FILE)
    try:
        return _built(source, config, kind, progress, trust_remote_code)
    except Unsupported as unknown:
        reason = str(unknown)
    exported = export(name, reason, source, kind, progress, trust_remote_code=trust_remote_code)
    graph = ov.Core().read_model(exported / GRAPH_FILE)
    narrow_weights(graph)
    return graph


def _built(source: Path, config: Config, kind: Kind, progress: Progress, trust_remote_code: bool) -> ov.Model:
    if config.model_type not in _BUILDERS:
        raise Unsupported(f"the architecture {config.model_type}")
    if trust_remote_code and getattr(config, "auto_map", None):
        raise Unsupported("code of its own")
    if getattr(config, "quantization_config", None):
        raise Unsupported("quantised weights")
    if not getattr(config, "is_causal", True):
        raise Unsupported("attention in both directions")
    if not (paths := checkpoint_files(source)):
        raise Unsupported("weights in PyTorch's own format")
    weights = Weights(paths, progress)
    progress.begin("building the graph", weights.byte_count)
    return _BUILDERS[config.model_type](config, weights, kind)
