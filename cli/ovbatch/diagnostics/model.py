"""What `check` and `models add` say of a model."""

from collections.abc import Iterator

from ovbatch.terminal.tables import indented
from ovbatch_worker.engines.host_memory import free_host_memory
from ovbatch_worker.engines.memory import DEFAULT_CACHE_TOKENS, STEP_BYTES, MemoryNeeds
from ovbatch_worker.models.overview import Overview

_USES = {
    "language": "completions, chats, scores, labels and JSON answers",
    "embedding": "embeddings",
    "classifier": "classification and reranking",
}
_HYBRID_USES = "completions and chats; no scores, labels, logprobs or JSON schemas, since it has recurrent state"


def model_lines(model: Overview) -> Iterator[tuple[str, str]]:
    yield "model", f"{model.architecture}, about {model.parameter_count / 1e6:,.0f}M parameters"
    yield "can do", _HYBRID_USES if model.is_hybrid and model.kind == "language" else _USES[model.kind]
    if model.route:
        yield "route", model.route
    needs, free = MemoryNeeds(model.weight_bytes + STEP_BYTES, 4 * model.kv_values_per_token), free_host_memory()
    with_cache = f", and {needs.bytes_with(DEFAULT_CACHE_TOKENS) / 1e9:.1f} GB with a full cache"
    verdict = ", so it will not fit here; try --precision int8 or a smaller model" if free < needs.min_bytes else ""
    needed = f"about {needs.min_bytes / 1e9:.1f} GB{with_cache if needs.token_bytes else ''}"
    yield "memory", f"{needed}; {free / 1e9:.1f} GB is free{verdict}"


def model_report(name: str, model: Overview) -> str:
    return f"{name}\n{indented(model_lines(model))}"
