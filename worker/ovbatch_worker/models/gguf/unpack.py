"""Writes what a GGUF file holds as the folder that transformers would save."""

import json
from pathlib import Path

from ovbatch_worker.models.gguf.config import read_config
from ovbatch_worker.models.gguf.reader import GgufFile
from ovbatch_worker.models.gguf.tokenizer import check_tokenizer, end_tokens, read_tokenizer
from ovbatch_worker.models.gguf.weights import tensor_names, write_weights
from ovbatch_worker.models.progress import Progress


def write_config(file: GgufFile, folder: Path) -> None:
    """Refuses all that the file's header shows to be unsupported."""
    config = read_config(file)
    tensor_names(file, config)
    check_tokenizer(file)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_settings(file: GgufFile, folder: Path) -> None:
    """All but the weights."""
    write_config(file, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_tokens(file)}))
    read_tokenizer(file).save_pretrained(folder)


def unpack(name: str, path: Path, folder: Path, progress: Progress) -> dict[str, Path]:
    """The files that it wrote into `folder`, by their names."""
    file = GgufFile(name, path)
    write_settings(file, folder)
    write_weights(file, read_config(file), folder, progress)
    return {each.relative_to(folder).as_posix(): each for each in folder.rglob("*") if each.is_file()}
