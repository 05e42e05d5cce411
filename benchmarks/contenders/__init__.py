"""One module for each program in the comparison. Each runs in its own environment, and imports only its own.

A module's `Contender(setup)` loads the model. It has a `version`, and of these methods the ones that it can:

    score(rows, size)     the logprobs of all rows' choices, in one list
    label(rows, size)     each row's label: of TOPICS, as the answer to TOPIC_QUESTION or as the best of its choices
    generate(rows, size)  each row's text
    extract(rows, size)   each row's JSON text, under SCHEMA
    embed(rows, size)     each row's vector
    rerank(rows, size)    the scores of all rows' documents, in one list
    classify(rows, size)  each row's probabilities

`size` is the batch size in the program's own terms, where it has one to choose.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Kind = Literal["score", "label", "generate", "extract", "embed", "rerank", "classify"]
Precision = Literal["exact", "auto", "half", "int8"]
"""For a peer, `exact` is float32, `half` is bfloat16, and `int8` is its own form of 8-bit weights."""
Row = dict[str, Any]

GENERATED_TOKENS = 64
MAX_CLASSIFIER_TOKENS = 512
TOPIC_QUESTION = "What is the topic of this article?"
TOPICS = ["world", "sports", "business", "technology"]
MAX_EXTRACTED_TOKENS = 96
_FIELDS = {
    "organisation": {"type": "string"},
    "place": {"type": "string"},
    "topic": {"enum": TOPICS},
    "mentions_money": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
CORES = len(os.sched_getaffinity(0))
PEERS = Path(__file__).parents[2] / ".peers"


@dataclass(frozen=True)
class Setup:
    model: str
    kind: Kind
    precision: Precision
    variant: str

    def converted(self, form: str) -> Path:
        """Where the model is kept in a peer's own form."""
        folder = PEERS / "models" / self.model.strip("/").replace("/", "--")
        folder.mkdir(parents=True, exist_ok=True)
        return folder / form


def pairs(rows: list[Row]) -> list[tuple[str, str]]:
    return [(row["query"], document) for row in rows for document in row["documents"]]


def first_tokens(encode: Any) -> list[int]:
    """Of each topic, after a space. To choose among these is the least work that gives a label."""
    return [encode(f"is {topic}")[len(encode("is"))] for topic in TOPICS]


def sequences(rows: list[Row], encode: Any) -> list[tuple[list[int], int]]:
    """Each choice's tokens with its context's, and the number of the context's."""
    contexts = [len(encode(row["context"])) for row in rows]
    pairs = zip(rows, contexts, strict=True)
    return [(encode(row["context"] + choice), context) for row, context in pairs for choice in row["choices"]]
