"""95% intervals, and whether two rates differ by more than chance."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

_Z = 1.959964


def rate_interval(count: int, total: int) -> tuple[float, float]:
    """Wilson's interval, which stays honest at 0 and at 100%."""
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return (centre - half if count else 0.0), (centre + half if count < total else 1.0)


def cautious_rate(count: int, total: int) -> float:
    """The upper end of the normal interval. The gentlest edit that passes a test has usually been lucky."""
    share = count / max(total, 1)
    return min(share + _Z * math.sqrt(share * (1 - share) / max(total, 1)), 1.0)


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The normal interval for the mean of values that are never negative."""
    half = _Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else fmean(values)
    return max(fmean(values) - half, 0.0), fmean(values) + half


def standard_errors_above(rate: float, total: int, other: float, other_total: int) -> float:
    pooled = (rate * total + other * other_total) / (total + other_total)
    error = math.sqrt(pooled * (1 - pooled) * (1 / total + 1 / other_total))
    return (rate - other) / error if error else 0.0


def chance_of_split(heads: int, tails: int) -> float:
    """That a fair coin gives so many heads or more: the one-sided sign test."""
    return sum(math.comb(heads + tails, count) for count in range(tails + 1)) / 2 ** (heads + tails)
