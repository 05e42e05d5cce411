"""Holds a program's answers against those of ovbatch in float32."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.contenders import Kind, Row
from tests.reference import TOLERANCE

_TIE = 1e-5  # repeated texts are this close, and either may come first


def by_row(rows: Sequence[Row], kind: Kind, results: Sequence[Any]) -> list[Any]:
    """The scores of all rows' choices or documents come in one list."""
    if kind not in ("score", "rerank"):
        return list(results)
    scores = iter(results)
    return [list(islice(scores, len(row["choices" if kind == "score" else "documents"]))) for row in rows]


def differing(kind: Kind, expected: Sequence[Any], found: Sequence[Any]) -> int:
    """The rows with another best choice, label, text, JSON value, order of documents, or nearest row by cosine."""
    if kind == "embed":
        return _other_neighbours(np.array(expected), np.array(found))
    if kind == "rerank":
        return sum(_has_other_order(ours, theirs) for ours, theirs in zip(expected, found, strict=True))
    decide = {"score": np.argmax, "classify": np.argmax, "extract": _parsed}.get(kind, str)
    return sum(bool(decide(ours) != decide(theirs)) for ours, theirs in zip(expected, found, strict=True))


def disagreement(kind: Kind, expected: Sequence[Any], found: Sequence[Any], scored_tokens: ArrayLike) -> str | None:
    """Why two programs that both compute in float32 cannot have done the same work. Both are by row."""
    if kind == "score":
        gap = (np.abs(np.concatenate(expected) - np.concatenate(found)) / scored_tokens).max()
        return None if gap < TOLERANCE else f"a logprob is off by {gap:.2g} for each token"
    if kind == "embed":
        cosine = (np.array(expected) * found).sum(axis=1).min()
        return None if cosine > 0.9999 else f"a cosine is {cosine:.5f}"
    if kind in ("rerank", "classify"):
        gap = np.abs(np.concatenate(expected) - np.concatenate(found)).max()
        return None if gap < TOLERANCE else f"a score is off by {gap:.2g}"
    if kind == "extract":
        return None  # grammars differ in the spaces and tokens that they allow, and the answers with them
    # At a near tie, rounding decides a token and with it all that follow.
    same = 1 - differing(kind, expected, found) / len(expected)
    return None if same >= 0.9 else f"{same:.0%} of the answers are the same"


def _has_other_order(expected: Sequence[float], found: Sequence[float]) -> bool:
    in_found_order = np.array(expected)[np.argsort(found)]
    return bool((np.diff(in_found_order) < -_TIE).any())


def _parsed(text: str | None) -> Any:
    """None for an answer that the token limit cut off."""
    try:
        return json.loads(text or "")
    except ValueError:
        return None


def _other_neighbours(expected: np.ndarray, found: np.ndarray) -> int:
    ours, theirs = (vectors @ vectors.T - 3 * np.eye(len(vectors)) for vectors in (expected, found))
    chosen = ours[np.arange(len(ours)), theirs.argmax(axis=1)]
    return int((chosen < ours.max(axis=1) - _TIE).sum())
