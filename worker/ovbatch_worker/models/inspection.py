"""Describes a model, or refuses it, from its settings and the sizes of its files. It reads no weights."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from ovbatch_core.constants import Precision
from ovbatch_worker.models.architectures import builder_for
from ovbatch_worker.models.architectures.layers import Config
from ovbatch_worker.models.architectures.weights import Unsupported, checkpoint_files
from ovbatch_worker.models.convert.classifier import read_classifier_config
from ovbatch_worker.models.convert.config import kind_of, load_config
from ovbatch_worker.models.convert.optimum import require_optimum
from ovbatch_worker.models.convert.paged_attention import check_attention
from ovbatch_worker.models.convert.prepare import link_into
from ovbatch_worker.models.convert.sentence_transformers import read_embedding_config
from ovbatch_worker.models.gguf.reader import GgufFile
from ovbatch_worker.models.gguf.unpack import write_config
from ovbatch_worker.models.overview import Overview
from ovbatch_worker.models.prepared import GRAPH_FILE, LARGE_PARAMETER_COUNT, Kind
from ovbatch_worker.models.sources.files import GGUF_FILE, WEIGHT_FILES, read_json

# What the configurations of hybrids call their layers that keep no keys and values.
_RECURRENT_LAYERS = {"conv", "linear_attention"}
_COMPRESSED_BYTES = {"int8": 1.0, "int4": 0.6}  # for each parameter


def inspect(name: str, files: dict[str, Path], precision: Precision, *, trust_remote_code: bool) -> Overview:
    with TemporaryDirectory() as scratch:
        source = link_into(files, Path(scratch))
        gguf = GgufFile(name, files[GGUF_FILE]) if GGUF_FILE in files else None
        if gguf:
            write_config(gguf, source)
        config = load_config(name, source, trust_remote_code=trust_remote_code)
        kind = kind_of(name, config, source)
        _check_settings(name, config, kind, source)
        stored = sum(path.stat().st_size for file, path in files.items() if WEIGHT_FILES.fullmatch(file))
        if gguf:
            route, parameters, stored = "unpacked from GGUF", gguf.parameter_count, 2 * gguf.parameter_count
        elif GRAPH_FILE in files:
            route, parameters = "a ready OpenVINO IR", _graph_parameters(files[GRAPH_FILE])
        else:
            route = _route(name, config, kind, source, trust_remote_code)
            parameters = stored // _number_bytes(source)
    if precision in _COMPRESSED_BYTES:
        weight_bytes = int(parameters * _COMPRESSED_BYTES[precision])
    else:
        weight_bytes = 2 * 4 * parameters if parameters < LARGE_PARAMETER_COUNT else stored
    layers = getattr(config, "layer_types", None) or []
    recurrent = sum(layer in _RECURRENT_LAYERS for layer in layers)
    kv_values = _kv_values(config, recurrent) if kind == "language" else 0
    return Overview(config.model_type, kind, route, bool(recurrent), parameters, weight_bytes, kv_values)


def _check_settings(name: str, config: Config, kind: Kind, source: Path) -> None:
    """The warnings are left to the conversion, which reads the same files."""
    match kind:
        case "language":
            check_attention(name, config)
        case "embedding":
            read_embedding_config(source, lambda warning: None)
        case "classifier":
            read_classifier_config(name, config, source, lambda warning: None)


def _route(name: str, config: Config, kind: Kind, source: Path, trust_remote_code: bool) -> str:
    try:
        builder_for(config, kind, trust_remote_code=trust_remote_code)
        if not checkpoint_files(source):
            raise Unsupported("weights in PyTorch's own format")
    except Unsupported as reason:
        require_optimum(name, str(reason))
        return f"exported by optimum-intel, because of {reason}"
    return "built directly from safetensors"


def _number_bytes(source: Path) -> int:
    stated = read_json(source / "config.json")
    return 2 if (stated.get("dtype") or stated.get("torch_dtype")) in ("float16", "bfloat16") else 4


def _graph_parameters(graph: Path) -> int:
    constants = ElementTree.parse(graph).iterfind("layers/layer[@type='Const']/data")
    shapes = (constant.get("shape", "").split(",") for constant in constants)
    return sum(math.prod(map(int, shape)) for shape in shapes if len(shape) > 1)


def _kv_values(config: Config, recurrent_layers: int) -> int:
    """Zero where the configuration has names of its own for these sizes."""
    heads, width, layers = (
        getattr(config, key, 0) for key in ("num_attention_heads", "hidden_size", "num_hidden_layers")
    )
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if not all(isinstance(size, int) and size for size in (heads, width, layers, kv_heads)):
        return 0
    return int(2 * (layers - recurrent_layers) * kv_heads * (getattr(config, "head_dim", None) or width // heads))
