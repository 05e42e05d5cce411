"""Tests and 95% intervals for the difference between paired observations."""

import math
from statistics import NormalDist

ALPHA = 0.05


def mcnemar_p_value(gained: int, lost: int) -> float:
    """Exact and two-sided: twice the smaller tail of a fair coin's tosses."""
    if gained == lost:
        return 1.0
    return min(1.0, 2 * _incomplete_beta(max(gained, lost), min(gained, lost) + 1, 0.5))


def share_interval(gained: int, lost: int, pairs: int) -> tuple[float, float]:
    """Bonett and Price's, for a difference of shares. Wald's is far too narrow where few pairs disagree."""
    up, down = (gained + 1) / (pairs + 2), (lost + 1) / (pairs + 2)
    margin = NormalDist().inv_cdf(1 - ALPHA / 2) * math.sqrt((up + down - (up - down) ** 2) / (pairs + 2))
    return max(up - down - margin, -1.0), min(up - down + margin, 1.0)


class PairedT:
    """Student's t for the mean of differences that come one at a time. Test and interval need two of them."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self._squares = 0.0

    def add(self, difference: float) -> None:
        self.count += 1
        step = difference - self.mean
        self.mean += step / self.count
        self._squares += step * (difference - self.mean)

    def p_value(self) -> float:
        return self._tails(self.mean / self._standard_error) if self._squares else float(self.mean == 0)

    def interval(self) -> tuple[float, float]:
        low, high = 1.0, 13.0  # the quantile is 12.7 for two pairs, and falls to 1.96
        while high - low > 1e-12:
            middle = (low + high) / 2
            low, high = (middle, high) if self._tails(middle) > ALPHA else (low, middle)
        return self.mean - high * self._standard_error, self.mean + high * self._standard_error

    @property
    def _standard_error(self) -> float:
        return math.sqrt(self._squares / (self.count - 1) / self.count)

    def _tails(self, t: float) -> float:
        freedom = self.count - 1
        return _incomplete_beta(freedom / 2, 0.5, freedom / (freedom + t * t))


def _incomplete_beta(a: float, b: float, x: float) -> float:
    """The regularised function, by its continued fraction, which takes on the order of sqrt(a + b) terms."""
    if x in (0, 1):
        return x
    if x > (a + 1) / (a + b + 2):
        return 1 - _incomplete_beta(b, a, 1 - x)
    fraction = 1.0
    for m in range(50 + 2 * math.isqrt(int(a + b)), 0, -1):
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m - 1) * (a + b + m - 1) * x / ((a + 2 * m - 2) * (a + 2 * m - 1))
        fraction = 1 + odd / (1 + even / fraction)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)
