"""For each kind of row, what its answer adds to the job's metrics, and the result columns that say so."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from ovbatch_core.domain.jobs import JobOptions, MetricCounts
from ovbatch_core.domain.questions import decide
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import GOLD, Fields
from ovbatch_core.protocol.choices import choice_lengths, split_choices
from ovbatch_core.protocol.grading.gold import Readings, is_blank, read_choice, read_gold_field, read_label
from ovbatch_core.protocol.grading.matching import parse_match
from ovbatch_core.protocol.messages import listed

_CORRECT = {"correct": pa.bool_()}
_LEFT_OUT = "so the accuracy leaves out this row and any like it"


class Grade(NamedTuple):
    counts: MetricCounts
    columns: Mapping[str, Any] = {}  # those that the grader has a type for go into the results


class Grader:
    """By itself, for a kind of row that has no metric."""

    def __init__(self, options: JobOptions) -> None:
        self.options = options

    @property
    def types(self) -> Mapping[str, pa.DataType]:
        """Its result columns. There are none unless a flag asks, since a carried column may have such a name."""
        return {}

    def honours(self, fields: Fields) -> Collection[str]:
        """The job's grading options that have an effect on this row."""
        return ()

    def warning(self, fields: Fields) -> str | None:
        """What is amiss with the row's gold, in words that are the same for all rows like it."""
        return None

    def grade(self, fields: Fields, result: Result) -> Grade:
        return Grade(MetricCounts())

    def columns(self, fields: Fields, result: Result) -> Fields:
        values = self.grade(fields, result).columns if self.types and not result.error_code else {}
        return {name: values.get(name) for name in self.types}

    def _doubt(self, gold: Any, readings: Readings, noun: str) -> str | None:
        name, form = f'"{self.options.gold_column or "gold"}"', self.options.gold_as
        if not readings and not is_blank(gold):
            hint = " (for numbers from 1, pass --gold-as index-from-1)" * (form is None and str(gold).isdigit())
            return f"{name} names no {noun}{f' by its {form}' if form else hint}, {_LEFT_OUT}"
        taken = next(iter(readings), "")
        for other, index in readings.items():
            if index != readings[taken]:
                return (
                    f"{name} is one {noun}'s {taken} and another's {other}; unless --gold-as says otherwise, "
                    f"it counts as the {taken} in this row and any like it"
                )
        return None


def counts_of(correct: bool | None, gold: Any) -> MetricCounts:
    if correct is None:
        return MetricCounts(ungraded=Counter(["no_gold" if is_blank(gold) else "unusable_gold"]))
    return MetricCounts(graded=1, correct=int(correct))


class ChoicesGrader(Grader):
    @property
    def types(self) -> Mapping[str, pa.DataType]:
        return {"best_text": pa.string(), **_CORRECT} if self.options.gold_column or self.options.choices_column else {}

    def honours(self, fields: Fields) -> Collection[str]:
        return ("gold_column", "gold_as", "group_by") if self.options.gold_column or "gold" in fields else ()

    def warning(self, fields: Fields) -> str | None:
        gold, readings = self.read_gold(fields)
        doubt = self._doubt(gold, readings, "choice")
        if doubt and not self.types:
            return f'"gold" is neither an index from 0 nor the text of a choice, {_LEFT_OUT}'
        return doubt

    def grade(self, fields: Fields, result: Result) -> Grade:
        (choices, _), (gold, readings) = split_choices(fields["choices"]), self.read_gold(fields)
        logprobs = [likelihood.logprob for likelihood in result.likelihoods]
        normalised = [logprob / length for logprob, length in zip(logprobs, choice_lengths(choices), strict=True)]
        best, right = logprobs.index(max(logprobs)), next(iter(readings.values()), None)
        correct = None if right is None else best == right
        counts = counts_of(correct, gold) if self.honours(fields) else MetricCounts()
        counts.correct_normalized = int(normalised.index(max(normalised)) == right)
        return Grade(counts, {"best_text": str(choices[best]).strip(), "correct": correct})

    def read_gold(self, fields: Fields) -> tuple[Any, Readings]:
        choices, own_labels = split_choices(fields["choices"])
        texts, gold = (
            [str(choice).strip() for choice in choices],
            fields.get(GOLD if self.options.gold_column else "gold"),
        )
        if not self.types:
            return gold, read_gold_field(gold, texts)
        return gold, {} if is_blank(gold) else read_choice(gold, texts, own_labels, self.options.gold_as)


class AnswerGrader(Grader):
    """For generated answers. Of several, it grades the first."""

    @property
    def types(self) -> Mapping[str, pa.DataType]:
        return {"extracted": pa.string(), **_CORRECT} if self.options.match else {}

    def honours(self, fields: Fields) -> Collection[str]:
        return ("gold_column", "match", "group_by") if self.options.match else ()

    def warning(self, fields: Fields) -> str | None:
        gold, how = fields.get(GOLD), self.options.match
        if how and not is_blank(gold) and not parse_match(how).golds(gold):
            return f'"{self.options.gold_column}" holds no {"number" if how == "number" else "answer"}, {_LEFT_OUT}'
        return None

    def grade(self, fields: Fields, result: Result) -> Grade:
        if not self.options.match:
            return super().grade(fields, result)
        match, gold = parse_match(self.options.match), fields.get(GOLD)
        golds = match.golds(gold)
        try:
            extracted, is_right = match.compare(result.generations[0].text, golds, self.options.gold_column or "")
        except (TimeoutError, MemoryError):
            return Grade(MetricCounts(ungraded=Counter(["pattern_timeout"])))
        correct = is_right if golds else None
        return Grade(counts_of(correct, gold), {"extracted": extracted, "correct": correct})


class LabelGrader(Grader):
    @property
    def types(self) -> Mapping[str, pa.DataType]:
        return _CORRECT if self.options.gold_column else {}

    def honours(self, fields: Fields) -> Collection[str]:
        return ("gold_column", "gold_as", "group_by")

    def warning(self, fields: Fields) -> str | None:
        return self._doubt(fields.get(GOLD), self._read(fields.get(GOLD)), "label")

    def grade(self, fields: Fields, result: Result) -> Grade:
        options, gold = self.options, fields.get(GOLD)
        chosen = self._chosen(result)
        best, right = chosen[options.gold_question], next(iter(self._read(gold).values()), None)
        correct = None if right is None else best == right
        counts = counts_of(correct, gold) if options.gold_column else MetricCounts()
        counts.labels.update(f"{question}/{label}" for question, label in enumerate(chosen))
        counts.confusion.update([] if right is None else [f"{right}/{best}"])
        return Grade(counts, {"correct": correct})

    def _chosen(self, result: Result) -> list[int]:
        """The index of each question's label."""
        if self.options.classifier:
            return self.options.classifier.chosen(result.classifications[0].scores)
        return [decision.best for decision in decide(self.options.questions, result, self.options.label_bias)]

    def _read(self, gold: Any) -> Readings:
        question = self.options.label_questions[self.options.gold_question]
        return {} if is_blank(gold) else read_label(gold, question, self.options.gold_as)


class MultiLabelGrader(LabelGrader):
    """A row is correct if it gets all of the gold's labels and no other."""

    def grade(self, fields: Fields, result: Result) -> Grade:
        gold, chosen = listed(fields.get(GOLD)), self._chosen(result)
        right = {next(iter(self._read(each).values()), None) for each in (gold if isinstance(gold, list) else [gold])}
        correct = None if None in right else right == set(chosen)
        counts = counts_of(correct, gold) if self.options.gold_column else MetricCounts()
        counts.labels.update(f"0/{label}" for label in chosen)
        return Grade(counts, {"correct": correct})


class PerplexityGrader(Grader):
    def honours(self, fields: Fields) -> Collection[str]:
        if self.options.text_kind is None:  # the model may turn out to be a classifier
            return ("gold_column", "gold_as", "group_by")
        return () if self.options.text_kind == "embed" else ("group_by",)

    def grade(self, fields: Fields, result: Result) -> Grade:
        if not result.likelihoods:  # the model embedded the text
            return super().grade(fields, result)
        (scored,) = result.likelihoods
        return Grade(MetricCounts(text_tokens=scored.tokens, text_logprob=scored.logprob))
