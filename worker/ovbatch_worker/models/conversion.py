"""Turns a model's source files into a folder that the engines load, by the quickest route that is right."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import openvino as ov

from ovbatch_worker.models import bert, facts, gpt2, llama, tokenizer_files
from ovbatch_worker.models.export import export
from ovbatch_worker.models.graph_file import narrow_weights, save_graph
from ovbatch_worker.models.layers import Config
from ovbatch_worker.models.layout import ADAPTER_CONFIG
from ovbatch_worker.models.lora import merge_adapter
from ovbatch_worker.models.paging import servable_length
from ovbatch_worker.models.pipeline_files import write_pipeline_files
from ovbatch_worker.models.pooling import with_pooling
from ovbatch_worker.models.prepared import GRAPH_FILE, LARGE_PARAMETER_COUNT, Kind, PreparedModel
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.recipe import read_recipe
from ovbatch_worker.models.weights import Unsupported, Weights, checkpoint_files

_BUILDERS: dict[str, Callable[[Config, Weights, Kind], ov.Model]] = {
    **dict.fromkeys(llama.FAMILY, llama.build),
    "gpt2": gpt2.build,
    "bert": bert.build,
}


def convert(
    name: str,
    files: dict[str, Path],
    fingerprint: str,
    folder: Path,
    progress: Progress,
    *,
    trust_remote_code: bool,
) -> None:
    with TemporaryDirectory(dir=folder) as scratch:
        source = _gathered(files, Path(scratch) / "source")
        if ADAPTER_CONFIG in files:
            merge_adapter(name, source, progress)
        config = facts.load_config(name, source, trust_remote_code=trust_remote_code)
        kind = facts.kind_of(name, config, source)
        recipe = read_recipe(source) if kind == "embedding" else None
        if recipe and "modules.json" not in files:
            progress.note("it has no sentence-transformers files, so an embedding is the mean of its tokens")
        tokenizer = tokenizer_files.load_tokenizer(name, source, trust_remote_code=trust_remote_code)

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
        )
        progress.begin("saving")
        model.save()
        save_graph(graph, folder, stays_narrow=model.parameter_count >= LARGE_PARAMETER_COUNT)
        shutil.copyfile(source / "config.json", folder / "config.json")
        tokenizer_files.write_tokenizer(tokenizer, folder, lower_case=bool(recipe and recipe.lower_case))
        if kind == "language":
            write_pipeline_files(model, tokenizer)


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
