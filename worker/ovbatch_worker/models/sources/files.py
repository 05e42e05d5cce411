"""Knows which files of a folder or a repository make up the model."""

import json
import re
import shutil
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.prepared import GRAPH_FILE

ADAPTER_CONFIG = "adapter_config.json"
GGUF_FILE = "model.gguf"  # the standard name of a GGUF file, which is a whole model

WEIGHT_FILES = re.compile(r"[^/]+\.(safetensors|bin|gguf)")
TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt"
    r"|[^/]+\.(model|tiktoken)"
)
_SETTINGS_FILES = re.compile(
    r"(config|generation_config|adapter_config|chat_template)\.json|chat_template\.jinja"
    r"|(modules|sentence_\w+_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
_CODE_FILES = re.compile(r"[^/]+\.py")

# Repositories often publish the same weights in several formats. The first that is there is used.
_WEIGHT_FORMATS = [
    re.compile(pattern)
    for pattern in (
        r"openvino_model\.(xml|bin)",
        r"adapter_model\.safetensors",
        r"model\.safetensors",
        r"model[^/]*-\d+-of-\d+\.safetensors|model\.safetensors\.index\.json",
        r"pytorch_model(-\d+-of-\d+)?\.bin|pytorch_model\.bin\.index\.json",
    )
]


def model_files(paths: Collection[str], fetch: Callable[[str], Path], *, with_code: bool) -> dict[str, str]:
    """Each of the model's files by its standard name, and the one among `paths` that holds it."""
    named = {path: path for path in paths} | _newest_version(paths)
    wanted = [TOKENIZER_FILES, _SETTINGS_FILES]
    wanted += [weights for weights in _WEIGHT_FORMATS if any(map(weights.fullmatch, named))][:1]
    if "modules.json" in named:
        wanted += _module_files(fetch(named["modules.json"]))
    if with_code:
        wanted.append(_CODE_FILES)
    return {name: path for name, path in named.items() if any(kind.fullmatch(name) for kind in wanted)}


def has_weights(names: Collection[str]) -> bool:
    return any(weights.fullmatch(name) for weights in _WEIGHT_FORMATS for name in names)


def is_gguf(path: Path) -> bool:
    # Hugging Face's cache and Ollama's keep their files without a suffix.
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(4) == b"GGUF"


def check_gguf_choice(name: str, paths: Collection[str], separator: str, chosen: str = "") -> None:
    """Among GGUF files the user must choose, because each is another quantisation."""
    choices = sorted(path for path in paths if path.endswith(".gguf"))
    if choices and chosen not in choices:
        problem = f"has no GGUF file {chosen}" if chosen else "holds only GGUF files"
        raise ModelError(f"{name} {problem}; name one as {name}{separator}FILE: {', '.join(choices)}")
    if chosen and not choices:
        raise ModelError(f"{name} has no GGUF files; leave out {separator}{chosen}")


def read_json(path: Path, *, missing_ok: bool = False) -> Any:
    if missing_ok and not path.exists():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path.resolve()} is not JSON ({error}); mend it, or download it again") from None


def _module_files(listing: Path) -> list[re.Pattern[str]]:
    """sentence-transformers numbers its modules' folders, as in 1_Pooling, but modules.json may name any."""
    folders = [PurePosixPath(module["path"]) for module in read_json(listing) if "Transformer" not in module["type"]]
    return [re.compile(rf"{re.escape(str(folder))}/(config\.json|model\.safetensors)") for folder in folders]


def _newest_version(paths: Collection[str]) -> dict[str, str]:
    """Model Server keeps each version in a numbered folder, and lets its graph have any name."""
    graphs = [
        PurePosixPath(path)
        for path in paths
        if re.fullmatch(r"\d+/[^/]+\.xml", path) and not path.endswith("tokenizer.xml")
    ]
    if not graphs:
        return {}
    graph = max(graphs, key=lambda path: (int(path.parent.name), path.name == GRAPH_FILE, path.name))
    prefix = f"{graph.parent}/"
    named = {path.removeprefix(prefix): path for path in paths if path.startswith(prefix)}
    return named | {GRAPH_FILE: str(graph), "openvino_model.bin": str(graph.with_suffix(".bin"))}


def link_file(source: Path, link: Path) -> None:
    """Windows keeps symbolic links for administrators, a hard link cannot cross drives, and FAT has neither."""
    # Elsewhere a hard link sets the source's change time, so it would seem to have been written to.
    for make in (link.symlink_to, link.hardlink_to) if sys.platform == "win32" else (link.symlink_to,):
        with suppress(OSError):
            make(source.resolve())
        if link.is_symlink() or link.exists():
            return
    shutil.copyfile(source, link)
