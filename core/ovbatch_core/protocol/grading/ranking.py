"""Grades the order of a row's documents against their true relevances."""

import math
from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from ovbatch_core.domain.jobs import MetricCounts
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import GOLD, Fields
from ovbatch_core.protocol.fields import parse_texts
from ovbatch_core.protocol.grading.gold import is_blank, read_choice
from ovbatch_core.protocol.grading.graders import Grade, Grader, counts_of
from ovbatch_core.protocol.messages import listed

_NDCG_DEPTH = 10
_MAX_RELEVANCE = 1e9  # JSON can hold a number that no float can


class RankingGrader(Grader):
    @property
    def types(self) -> Mapping[str, pa.DataType]:
        return dict.fromkeys(("ndcg", "reciprocal_rank"), pa.float64()) if self.options.gold_column else {}

    def honours(self, fields: Fields) -> Collection[str]:
        """A batch line has its documents in its body, and is not graded."""
        is_graded = self.options.gold_column and not isinstance(fields.get("body"), dict)
        return ("gold_column", "gold_as", "group_by") if is_graded else ()

    def warning(self, fields: Fields) -> str | None:
        if is_blank(fields.get(GOLD)) or not self.honours(fields) or any(self._relevances(fields)):
            return None
        return (
            f'"{self.options.gold_column}" is neither the index of a document nor a relevance for each, with one '
            "above 0 and none below, so nDCG and MRR leave out this row and any like it"
        )

    def grade(self, fields: Fields, result: Result) -> Grade:
        if not self.honours(fields):
            return super().grade(fields, result)
        if not any(relevances := self._relevances(fields)):
            return Grade(counts_of(None, fields.get(GOLD)))
        ranked = [relevances[index] for index in result.ranking]
        ndcg = _discounted_gain(ranked) / _discounted_gain(sorted(ranked, reverse=True))
        reciprocal_rank = next(1 / rank for rank, relevance in enumerate(ranked, 1) if relevance)
        counts = MetricCounts(ranked=1, ndcg=ndcg, reciprocal_rank=reciprocal_rank)
        return Grade(counts, {"ndcg": ndcg, "reciprocal_rank": reciprocal_rank})

    def _relevances(self, fields: Fields) -> Sequence[float]:
        """None is above 0 where the gold cannot be used."""
        gold, documents = listed(fields.get(GOLD)), parse_texts("documents", fields["documents"])
        if isinstance(gold, list):
            are_numbers = all(isinstance(each, int | float) and 0 <= each < _MAX_RELEVANCE for each in gold)
            return gold if are_numbers and len(gold) == len(documents) else []
        readings = {} if is_blank(gold) else read_choice(gold, documents, [], self.options.gold_as)
        relevant = next(iter(readings.values()), None)
        return [index == relevant for index in range(len(documents))]


def _discounted_gain(ranked: Sequence[float]) -> float:
    """A relevance is its own gain, as in trec_eval and scikit-learn."""
    return sum(relevance / math.log2(rank + 1) for rank, relevance in enumerate(ranked[:_NDCG_DEPTH], 1))
