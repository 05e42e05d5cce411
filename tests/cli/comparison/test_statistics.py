import numpy as np
import pytest
from scipy import stats

from ovbatch.comparison.statistics import PairedT, mcnemar_p_value, share_interval


def test_mcnemar_is_the_exact_binomial_test():
    counts = [(gained, lost) for gained in range(12) for lost in range(12) if gained or lost]
    for gained, lost in [*counts, (0, 900), (480, 530), (30_000, 31_000), (500_000, 500_002), (501_500, 500_000)]:
        expected = stats.binomtest(gained, gained + lost).pvalue
        assert mcnemar_p_value(gained, lost) == pytest.approx(expected, rel=1e-7, abs=0)
    assert mcnemar_p_value(0, 0) == 1


@pytest.mark.parametrize(("pairs", "shift"), [(2, 1), (3, 0), (10, 0.5), (200, 0), (200, 3), (100_000, 0.006)])
def test_the_paired_t_is_scipys(pairs, shift):
    first, noise = np.random.default_rng(pairs).normal(size=(2, pairs))
    second, test = first + noise + shift, PairedT()
    for difference in (second - first).tolist():
        test.add(difference)
    expected = stats.ttest_rel(second, first)
    assert test.p_value() == pytest.approx(expected.pvalue, rel=1e-7, abs=0)
    assert test.interval() == pytest.approx(tuple(expected.confidence_interval()), rel=1e-7)


@pytest.mark.parametrize("pairs", [5, 10, 30, 100])
def test_the_interval_of_shares_covers_the_truth_also_with_few_rows(pairs):
    """The exact coverage, summed over every table that the pairs can give."""
    tables = np.array([(up, down, pairs - up - down) for up in range(pairs + 1) for down in range(pairs + 1 - up)])
    low, high = np.array([share_interval(up, down, pairs) for up, down, _ in tables]).T
    observed = (tables[:, 0] - tables[:, 1]) / pairs
    assert np.all((low >= -1) & (low <= observed) & (observed <= high) & (high <= 1) & (low < high))
    for up, down in [(0.02, 0.01), (0.05, 0.05), (0.1, 0.02), (0.2, 0.1), (0.3, 0.3), (0.5, 0.1)]:
        chances = stats.multinomial.pmf(tables, pairs, [up, down, 1 - up - down])
        assert chances[(low <= up - down) & (up - down <= high)].sum() > 0.93


def test_with_many_rows_the_interval_of_shares_is_that_of_their_differences():
    expected = stats.ttest_1samp([1] * 900 + [-1] * 600 + [0] * 8500, 0).confidence_interval()
    assert share_interval(900, 600, 10_000) == pytest.approx(tuple(expected), abs=2e-5)
