"""One module for each program in the comparison. Each runs in its own environment, and imports only its own.

A module's `Contender(setup)` loads the model. It has a `version`, and of these methods the ones that it can:

    score(rows, size)     the logprobs of all rows' choices, in one list
    generate(rows, size)  each row's text
    embed(rows, size)     each row's vector
    rerank(rows, size)    the scores of all rows' documents, in one list
    classify(rows, size)  each row's probabilities

`size` is the batch size in the program's own terms, where it has one to choose.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Kind = Literal["score", "generate", "embed", "rerank", "classify"]
Row = dict[str, Any]

GENERATED_TOKENS = 64
MAX_CLASSIFIER_TOKENS = 512
CORES = len(os.sched_getaffinity(0))
PEERS = Path(__file__).parents[2] / ".peers"


@dataclass(frozen=True)
class Setup:
    model: str
    kind: Kind
    is_half: bool
    variant: str

    def converted(self, form: str) -> Path:
        """Where the model is kept in a peer's own form."""
        folder = PEERS / "models" / self.model.strip("/").replace("/", "--")
        folder.mkdir(parents=True, exist_ok=True)
        return folder / form


def pairs(rows: list[Row]) -> list[tuple[str, str]]:
    return [(row["query"], document) for row in rows for document in row["documents"]]


def sequences(rows: list[Row], encode: Any) -> list[tuple[list[int], int]]:
    """Each choice's tokens with its context's, and the number of the context's."""
    contexts = [len(encode(row["context"])) for row in rows]
    pairs = zip(rows, contexts, strict=True)
    return [(encode(row["context"] + choice), context) for row, context in pairs for choice in row["choices"]]
