"""What the harness must know of a model to build its requests, read from the files that `hf` would read."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from lm_eval.models.utils import resolve_max_length

from ovbatch_core.constants import Precision
from ovbatch_core.errors import ModelError
from ovbatch_worker.models.cache import prepare, record_of
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import GGUF_FILE
from ovbatch_worker.models.sources.resolve import Source, full_name


@dataclass(frozen=True)
class ModelInfo:
    tokenizer: Any
    max_length: int
    generation_config: dict[str, Any]
    fingerprint: str | None = None  # on a cluster, only a job's answer tells it


@dataclass(frozen=True)
class TokenizerOptions:
    tokenizer: str | None = None  # a folder or a Hugging Face id to read in place of the model's
    add_bos_token: bool | None = None
    trust_remote_code: bool = False


def describe_local(model: str, precision: Precision, cache: Path, options: TokenizerOptions) -> ModelInfo:
    """Prepares the model, and reads the very files that its fingerprint covers."""
    prepared = prepare(model, cache, precision=precision, trust_remote_code=options.trust_remote_code)
    if prepared.kind != "language":
        raise ModelError(f"{model} gives embeddings only; the harness needs a language model")
    source = Source.load(record_of(cache, Source(full_name(model))))
    with Progress(model) as progress:
        files = source.find_files(progress, with_code=options.trust_remote_code)
    with TemporaryDirectory() as scratch:
        if GGUF_FILE in files:
            from ovbatch_worker.models.gguf.reader import GgufFile
            from ovbatch_worker.models.gguf.unpack import write_settings

            write_settings(GgufFile(model, files[GGUF_FILE]), Path(scratch))
            files = {path.name: path for path in Path(scratch).iterdir()}
        # An adapter may bring a tokenizer of its own, while its configuration is its base's.
        vocabulary = files.get("tokenizer.json", files["config.json"])
        description = _describe(str(files["config.json"].parent), options.tokenizer or str(vocabulary.parent), options)
    return replace(description, max_length=prepared.max_length, fingerprint=prepared.fingerprint)


def describe_served(model: str, options: TokenizerOptions) -> ModelInfo:
    """For a model that workers serve: this machine downloads no weights."""
    name = options.tokenizer or model
    return _describe(name, name, options)


def _describe(config_source: str, tokenizer_source: str, options: TokenizerOptions) -> ModelInfo:
    from ovbatch_worker.models.convert.tokenizer import load_tokenizer

    name, revision = _split(tokenizer_source)
    bos = {} if options.add_bos_token is None else {"add_bos_token": options.add_bos_token}
    advice = "name the model's folder or Hugging Face id with --model_args tokenizer=NAME"
    try:
        tokenizer, _ = load_tokenizer(name, revision=revision, trust_remote_code=options.trust_remote_code, **bos)
        config, generation_config = (_read(config_source, file) for file in ("config.json", "generation_config.json"))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"the tokenizer of {tokenizer_source} cannot be read ({cause}); {advice}") from None
    # Given no vocabulary, transformers makes up an empty one.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"{tokenizer_source} has no tokenizer; {advice}")
    sizes = SimpleNamespace(**config.get("text_config") or config)
    return ModelInfo(tokenizer, resolve_max_length(sizes, tokenizer), generation_config)


def _read(source: str, file: str) -> dict[str, Any]:
    """Empty where the model has no such file."""
    from transformers.utils import cached_file

    name, revision = _split(source)
    path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return dict(json.loads(Path(path).read_bytes())) if path else {}


def _split(source: str) -> tuple[str, str | None]:
    """A folder alone, or an id with its revision."""
    name = full_name(source)
    if Path(name).is_absolute():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None
