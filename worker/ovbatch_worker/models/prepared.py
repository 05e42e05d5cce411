"""What the engines need to know about a model that is ready to load."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

Precision = Literal["exact", "half", "int8", "int4"]
Kind = Literal["language", "embedding"]

GRAPH_FILE = "openvino_model.xml"
FACTS_FILE = "prepared.json"


@dataclass(frozen=True)
class PreparedModel:
    folder: Path
    fingerprint: str
    """A hash of the source files, so it is the same for every precision."""
    precision: Precision
    kind: Kind
    architecture: str
    max_length: int
    """A language model's positions, or the number of tokens that a text to embed is cut to."""
    vocabulary_size: int
    end_tokens: frozenset[int]
    kv_values_per_token: int
    parameter_count: int
    width: int
    """A language model's hidden size, or the length of an embedding."""
    prompts: Mapping[str, str] = field(hash=False)
    default_prompt: str
    """The text of the prompt that goes before every text to embed, unless another is chosen."""

    def save(self) -> None:
        facts = asdict(self) | {"end_tokens": sorted(self.end_tokens)}
        del facts["folder"], facts["precision"]
        (self.folder / FACTS_FILE).write_text(json.dumps(facts, indent=2))

    @classmethod
    def load(cls, folder: Path, precision: Precision) -> "PreparedModel":
        facts = json.loads((folder / FACTS_FILE).read_bytes())
        facts["end_tokens"] = frozenset(facts["end_tokens"])
        return cls(folder=folder, precision=precision, **facts)
