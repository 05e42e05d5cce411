"""The harness's likelihood requests, gathered into rows of one context and its continuations."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ovbatch_core.domain.requests import Tokens
from ovbatch_core.domain.rows import LENGTHS, Fields

# A row never spans shards. Some tasks put every request under the empty context, and one row would hold them all.
ROW_TOKENS = 1024


class Pair(NamedTuple):
    context: Tokens
    continuation: Tokens

    def truncated(self, max_length: int) -> "Pair":
        """From the left. The last token is predicted, and takes no position."""
        return Pair(self.context[-(max_length + 1 - len(self.continuation)) :], self.continuation)


def choice_rows(pairs: Iterable[Pair]) -> Iterator[Fields]:
    """Each distinct pair once, and in order, so that those with a common prefix are neighbours."""
    for context, group in groupby(sorted(set(pairs)), key=lambda pair: pair.context):
        choices: list[Tokens] = []
        size = 0
        for pair in group:
            if choices and size + len(pair.continuation) > ROW_TOKENS:
                yield {"context": context, "choices": choices}
                choices, size = [], 0
            choices.append(pair.continuation)
            size += len(pair.continuation)
        yield {"context": context, "choices": choices}


def document_row(pairs: Sequence[Pair], texts: Sequence[str]) -> Fields | None:
    """For `auto`, which must see in one row all that the harness compares. None where the contexts differ."""
    if len({pair.context for pair in pairs}) > 1 or sum(len(pair.continuation) for pair in pairs) > ROW_TOKENS:
        return None
    # acc_norm and acc_bytes leave out the task's delimiter. No backend is told it, so each possible one counts.
    lead = re.split(r"\w", texts[0], maxsplit=1)[0]
    starts = [end for end in range(len(lead) + 1) if all(text.startswith(lead[:end]) for text in texts)]
    choices = [[text[start:] for text in texts] for start in starts]
    lengths = {
        tuple(max(len(text.encode(errors="replace") if in_bytes else text), 1) for text in each)
        for each in choices
        for in_bytes in (False, True)
    }
    return {"context": pairs[0].context, "choices": [pair.continuation for pair in pairs], LENGTHS: sorted(lengths)}


def likelihoods(rows: Sequence[Fields], results: Sequence[Fields]) -> dict[Pair, tuple[float, bool]]:
    """Each pair's logprob, and whether greedy decoding gives its continuation."""
    return {
        Pair(row["context"], choice): (logprob, is_greedy)
        for row, result in zip(rows, results, strict=True)
        for choice, logprob, is_greedy in zip(
            row["choices"], result["choice_logprobs"], result["choice_is_greedy"], strict=True
        )
    }
