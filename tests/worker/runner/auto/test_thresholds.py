"""Margins, drifts and thresholds, with no model."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbatch_worker.runner.auto.margins import Comparison
from ovbatch_worker.runner.auto.thresholds import AUDIT_ONE_IN, SAMPLE_ROWS, Thresholds, is_audited

LOGPROBS = st.integers(-400, 0).map(lambda steps: steps / 8)  # few values, so that there are ties
CHOICES = st.lists(st.tuples(LOGPROBS, LOGPROBS, st.integers(1, 30), st.integers(1, 99)), min_size=1, max_size=6)
KINDS = st.sampled_from(["choice", "ranking"])


def two_labels(lead):
    return [Comparison.of_logits("label", (lead, 0))]


def measured(drift, rows=SAMPLE_ROWS):
    thresholds = Thresholds()
    for _ in range(rows):
        thresholds.measure(two_labels(5), two_labels(5 + drift), "sampled")
    return thresholds


@given(KINDS, CHOICES)
def test_an_outcome_changes_only_where_the_drift_reaches_the_margin(kind, choices):
    drafted, true, tokens, lengths = zip(*choices, strict=True)
    draft, exact = (Comparison.of_sums(kind, each, tokens, lengths) for each in (drafted, true))
    scores = [logprob / length for logprob, length in zip(true, lengths, strict=True)]
    assert exact.outcome[0] == scores.index(max(scores))
    assert draft.outcome == exact.outcome or draft.drift_to(exact) >= draft.margin


@given(KINDS, CHOICES)
def test_a_threshold_that_has_seen_a_change_would_catch_it_again(kind, choices):
    drafted, true, tokens, lengths = zip(*choices, strict=True)
    draft, exact = ([Comparison.of_sums(kind, each, tokens, lengths)] for each in (drafted, true))
    thresholds = Thresholds()
    for _ in range(SAMPLE_ROWS):
        thresholds.measure(draft, draft, "sampled")
    thresholds.measure(draft, exact, "close")
    assert draft[0].outcome == exact[0].outcome or thresholds.is_close(draft)


def test_a_margin_counts_in_the_error_of_one_token():
    assert Comparison.of_sums("choice", [-1, -11, -50], [9, 16, 16]).margin == 10 / 5
    assert Comparison.of_logits("ranking", [9, 1, 0]).margin == pytest.approx(1 / math.sqrt(2))
    assert Comparison.of_logits("label", [9, 1, 0]).margin == pytest.approx(8 / math.sqrt(2))


@given(st.lists(LOGPROBS, max_size=80), st.integers(0, SAMPLE_ROWS))
def test_no_draft_stands_before_its_kind_is_measured(leads, rows):
    thresholds, drafts = measured(0.01, rows), dict(enumerate(map(two_labels, leads)))
    checks = thresholds.select(drafts)
    assert list(checks.values()).count("sampled") == min(SAMPLE_ROWS - rows, len(leads))
    assert thresholds.is_close([Comparison.of_logits("ranking", (1000, 0))])


def test_the_audit_takes_its_share_of_any_regular_part_of_a_file():
    for stride in (1, 10, AUDIT_ONE_IN):
        rows = range(0, 10_000 * stride, stride)
        assert sum(map(is_audited, rows)) == pytest.approx(len(rows) / AUDIT_ONE_IN, rel=0.25)


def test_a_change_that_the_audit_finds_widens_the_threshold_most():
    by_margin, by_audit = measured(0.01), measured(0.01)
    assert not by_audit.is_close(two_labels(1))
    by_margin.measure(two_labels(1), two_labels(-1), "close")
    by_audit.measure(two_labels(1), two_labels(-1), "audited")
    assert [each.is_close(two_labels(lead)) for each in (by_margin, by_audit) for lead in (2, 4)] == [1, 0, 1, 1]


def test_a_long_job_with_heavy_tailed_drift_keeps_every_decision_for_a_fraction_of_its_rows():
    draw, thresholds, changed, recomputed = random.Random(0), Thresholds(), 0, 0
    for start in range(0, 10_000, 100):
        true = {row: draw.gauss(0, 2) for row in range(start, start + 100)}
        drafted = {row: lead + draw.choice((-1, 1)) * draw.expovariate(25) for row, lead in true.items()}
        changed += sum((true[row] > 0) != (lead > 0) for row, lead in drafted.items())
        while checks := thresholds.select({row: two_labels(lead) for row, lead in drafted.items()}):
            for row, check in checks.items():
                thresholds.measure(two_labels(drafted.pop(row)), two_labels(true[row]), check)
            recomputed += len(checks)
        assert all((true[row] > 0) == (lead > 0) for row, lead in drafted.items())
    assert changed > 50
    assert recomputed < 2_000
