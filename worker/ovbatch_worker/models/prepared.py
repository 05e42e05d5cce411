"""What the engines need to know about a model that is ready to load."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ovbatch_core.constants import Activation, Precision
from ovbatch_core.domain.questions import Classifier

Kind = Literal["language", "embedding", "classifier"]

GRAPH_FILE = "openvino_model.xml"
ROUNDED_TOKENS = "rounded_tokens"  # how the name begins of each node that rounds activations in an int8 graph
_METADATA_FILE = "prepared.json"

# On AVX2, loading 16-bit weights as float32 makes a batch 10 to 20% faster, for three or four times the
# memory. From this many parameters on, the memory matters more.
LARGE_PARAMETER_COUNT = 400_000_000


@dataclass(frozen=True)
class PreparedModel:
    folder: Path
    fingerprint: str
    """A hash of the source files, so it is the same for every precision. See `convert` for an exception."""
    precision: Precision
    kind: Kind
    architecture: str
    max_length: int
    """A language model's positions, or the number of tokens that a text to embed, or a pair, is cut to."""
    vocabulary_size: int
    end_tokens: frozenset[int]
    kv_values_per_token: int
    parameter_count: int
    width: int
    """The hidden size, or the length of an embedding."""
    prompts: Mapping[str, str] = field(hash=False)
    default_prompt: str
    """The text of the prompt that goes before every text to embed, unless another is chosen; or a reranker's task."""
    task_lengths: Mapping[str, int] = field(default_factory=dict, hash=False)
    """What a "query" or a "document" to embed is cut to, where that is not `max_length`."""
    chat: Mapping[str, Any] | None = field(default=None, hash=False)
    """Where a text to embed goes through the chat template: its `format`, `arguments` and `restore_suffix`."""
    labels: tuple[str, ...] = ()
    """A classifier's name for each of its logits."""
    activation: Activation = "identity"
    """What transformers' pipeline applies to a classifier's logits for one text."""
    pair_activation: Activation = "sigmoid"
    """What CrossEncoder applies for a query and a document: to those logits, or to that of "yes" less that of "no"."""
    state_values: int = 0
    """The size of the recurrent state that a hybrid keeps for each sequence, besides keys and values."""

    @property
    def classifier(self) -> Classifier | None:
        return Classifier(self.labels, self.activation) if self.kind == "classifier" else None

    @property
    def stored_bytes(self) -> int:
        return (self.folder / GRAPH_FILE).with_suffix(".bin").stat().st_size

    @property
    def weight_bytes(self) -> int:
        """What the weights take in an engine. Float32 ones are held twice: as they are, and packed for the CPU."""
        is_widened = self.precision in ("exact", "half") and self.parameter_count < LARGE_PARAMETER_COUNT
        return 2 * 4 * self.parameter_count if is_widened else self.stored_bytes

    def save(self) -> None:
        metadata = asdict(self) | {"end_tokens": sorted(self.end_tokens)}
        del metadata["folder"], metadata["precision"]
        (self.folder / _METADATA_FILE).write_text(json.dumps(metadata, indent=2))

    @classmethod
    def load(cls, folder: Path, precision: Precision) -> "PreparedModel":
        metadata = json.loads((folder / _METADATA_FILE).read_bytes())
        metadata["end_tokens"] = frozenset(metadata["end_tokens"])
        metadata["labels"] = tuple(metadata.get("labels", ()))
        return cls(folder=folder, precision=precision, **metadata)
