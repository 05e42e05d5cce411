"""Turns a model's source files into a folder that the engines load, with a builder or else optimum-intel."""

import hashlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import openvino as ov
import tokenizers

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures import builder_for
from ovbatch_worker.models.architectures.layers import Config
from ovbatch_worker.models.architectures.pooling import with_pooling
from ovbatch_worker.models.architectures.weights import Unsupported, Weights, checkpoint_files
from ovbatch_worker.models.convert.classifier import (
    check_padding,
    read_classifier_config,
    with_classifier_inputs,
    with_reranker_settings,
)
from ovbatch_worker.models.convert.config import (
    end_tokens,
    kind_of,
    kv_values_per_token,
    load_config,
    parameter_count,
    positions,
    state_values,
)
from ovbatch_worker.models.convert.hybrid import add_position_ids, check_pipeline
from ovbatch_worker.models.convert.lora import merge_adapter
from ovbatch_worker.models.convert.optimum import export
from ovbatch_worker.models.convert.paged_attention import servable_length
from ovbatch_worker.models.convert.save import narrow_weights, save_graph
from ovbatch_worker.models.convert.sentence_transformers import (
    EmbeddingConfig,
    check_logit_score,
    logit_score_folder,
    read_embedding_config,
)
from ovbatch_worker.models.convert.tokenizer import read_tokenizer, same_tokens, write_tokenizer
from ovbatch_worker.models.prepared import GRAPH_FILE, LARGE_PARAMETER_COUNT, Kind, PreparedModel
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import ADAPTER_CONFIG, link_file
from ovbatch_worker.models.tokenizer import BACKEND_FILE


class _Settings(NamedTuple):
    config: Config
    kind: Kind
    embedding: EmbeddingConfig | None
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
    """A model that the cache's format 1 got wrong gets a new fingerprint, so that the wrong answers are not reused."""
    with TemporaryDirectory(dir=folder) as scratch:
        source = link_into(files, Path(scratch) / "source")
        if ADAPTER_CONFIG in files:
            merge_adapter(name, source, progress)
        config, kind, embedding, tokenizer, is_corrected = _read_settings(name, source, progress, trust_remote_code)
        if is_corrected:
            progress.note("transformers would give other tokens than its tokenizer.json does, so the file is followed")
        if replaces_wrong or is_corrected or (embedding and not embedding.fits_format_1):
            fingerprint = hashlib.sha256(f"{fingerprint} corrected".encode()).hexdigest()[: len(fingerprint)]
        task_lengths = embedding.task_lengths if embedding else {}
        classifier = read_classifier_config(name, config, source, progress.note) if kind == "classifier" else None

        graph, is_built = _load_graph(name, source, config, kind, progress, trust_remote_code)
        if embedding:
            graph = with_pooling(graph, embedding.pooling_modes, embedding.steps, embedding.dimensions)
            max_length = embedding.processing_length or embedding.max_length or int(tokenizer.model_max_length)
        elif classifier:
            graph = with_classifier_inputs(graph, config, has_segments="token_type_ids" in tokenizer.model_input_names)
            if not is_built:
                check_padding(name, graph)
            max_length = classifier.max_length or int(tokenizer.model_max_length)
        else:
            if state_values(graph):
                add_position_ids(graph)
            max_length = servable_length(name, graph, config, positions(config))

        model = PreparedModel(
            folder=folder,
            fingerprint=fingerprint,
            precision="exact",
            kind=kind,
            architecture=config.model_type,
            max_length=min(max_length, positions(config)),
            vocabulary_size=config.vocab_size,
            end_tokens=end_tokens(config, tokenizer, source),
            kv_values_per_token=kv_values_per_token(graph),
            state_values=state_values(graph),
            parameter_count=parameter_count(graph),
            width=graph.output().partial_shape[1].get_length() if embedding else config.hidden_size,
            prompts=embedding.prompts if embedding else {},
            default_prompt=embedding.default_prompt if embedding else "",
            task_lengths={task: min(length, positions(config)) for task, length in task_lengths.items()},
            chat=embedding.chat if embedding else None,
        )
        if classifier:
            model = replace(
                model,
                labels=classifier.labels,
                activation=classifier.activation,
                pair_activation=classifier.pair_activation,
            )
        elif logit_score_folder(source):
            model = with_reranker_settings(model, name, source)
        progress.begin("saving")
        model.save()
        save_graph(graph, folder, keep_16_bit=model.parameter_count >= LARGE_PARAMETER_COUNT)
        shutil.copyfile(source / "config.json", folder / "config.json")
        write_tokenizer(tokenizer, folder, lower_case=any(each and each.lower_case for each in (embedding, classifier)))
        if kind == "language":
            # openvino-genai would take the model's own sampling settings for defaults, so they are left out.
            generation = {"eos_token_id": sorted(model.end_tokens)} if model.end_tokens else {}
            (folder / "generation_config.json").write_text(json.dumps(generation))
        if model.state_values:
            progress.begin("checking the recurrent state")
            check_pipeline(name, model.architecture, folder)


def is_correct(name: str, files: dict[str, Path], folder: Path, progress: Progress, *, trust_remote_code: bool) -> bool:
    """Whether a `folder` of format 1 matches `files`. That format kept transformers' tokenizer and ignored settings."""
    with TemporaryDirectory() as scratch:
        settings = _read_settings(name, link_into(files, Path(scratch)), progress, trust_remote_code)
        if settings.embedding and not settings.embedding.fits_format_1:
            return False
        lower_case = bool(settings.embedding and settings.embedding.lower_case)
        (fresh := Path(scratch) / "prepared").mkdir()
        write_tokenizer(settings.tokenizer, fresh, lower_case=lower_case)
        return same_tokens(*(tokenizers.Tokenizer.from_file(str(each / BACKEND_FILE)) for each in (fresh, folder)))


def _read_settings(name: str, source: Path, progress: Progress, trust_remote_code: bool) -> _Settings:
    config = load_config(name, source, trust_remote_code=trust_remote_code)
    kind = kind_of(name, config, source)
    embedding = read_embedding_config(source, progress.note) if kind == "embedding" else None
    if embedding and not (source / "modules.json").exists():
        progress.note("it has no sentence-transformers files, so an embedding is the mean of its tokens")
    tokenizer, is_corrected = read_tokenizer(name, source, progress.note, trust_remote_code=trust_remote_code)
    check_logit_score(source, tokenizer)
    if embedding and embedding.chat and not tokenizer.chat_template:
        raise ModelError(f"{name} has message in its modality_config and no chat template; download it again")
    return _Settings(config, kind, embedding, tokenizer, is_corrected)


def link_into(files: dict[str, Path], folder: Path) -> Path:
    """The libraries want one folder, and the files may lie in several."""
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        link_file(path, folder / name)
    return folder


def _load_graph(
    name: str, source: Path, config: Config, kind: Kind, progress: Progress, trust_remote_code: bool
) -> tuple[ov.Model, bool]:
    """The graph, and whether a builder made it."""
    if (source / GRAPH_FILE).exists():
        return _read_graph(source), False
    try:
        return _build_graph(source, config, kind, progress, trust_remote_code), True
    except Unsupported as unknown:
        reason = str(unknown)
    exported = export(name, reason, source, kind, progress, trust_remote_code=trust_remote_code)
    graph = _read_graph(exported)
    narrow_weights(graph)
    return graph, False


def _read_graph(scratch: Path) -> ov.Model:
    core = ov.Core()
    core.set_property({"ENABLE_MMAP": sys.platform != "win32"})  # Windows could not delete the folder while mapped
    return core.read_model(scratch / GRAPH_FILE)


def _build_graph(source: Path, config: Config, kind: Kind, progress: Progress, trust_remote_code: bool) -> ov.Model:
    builder = builder_for(config, kind, trust_remote_code=trust_remote_code)
    if not (paths := checkpoint_files(source)):
        raise Unsupported("weights in PyTorch's own format")
    weights = Weights(paths, progress)
    progress.begin("building the graph", weights.byte_count)
    return builder.build(weights)
