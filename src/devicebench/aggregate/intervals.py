"""Intervals that hold for as few as two or three repeats."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev, variance
from typing import NamedTuple

from scipy.special import stdtrit


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    """None with a single repeat."""
    high: float | None = None


def _around(value: float, error: float, freedom: float, comparisons: int) -> Estimate:
    margin = float(stdtrit(freedom, 1 - 0.025 / comparisons)) * error
    return Estimate(value, value - margin, value + margin)


def difference(first: Sequence[float], second: Sequence[float], comparisons: int = 1) -> Estimate:
    """Of the means, with Welch's 95% interval, widened by Bonferroni's rule for `comparisons`."""
    value = fmean(first) - fmean(second)
    if min(len(first), len(second)) < 2:
        return Estimate(value)
    a, b = variance(first) / len(first), variance(second) / len(second)
    if a + b == 0:
        return Estimate(value, value, value)
    freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1))
    return _around(value, math.sqrt(a + b), freedom, comparisons)


def paired_difference(
    first: Sequence[float], second: Sequence[float], resolution: float, comparisons: int = 1
) -> Estimate:
    """For values that share their seeds or rounds. No spread counts as less than what one can resolve."""
    differences = [a - b for a, b in zip(first, second, strict=True)]
    if len(differences) < 2:
        return Estimate(differences[0])
    error = max(stdev(differences), resolution) / math.sqrt(len(differences))
    return _around(fmean(differences), error, len(differences) - 1, comparisons)


def ratio(above: Sequence[float], below: Sequence[float], comparisons: int = 1) -> Estimate:
    """Of the geometric means, from Welch's interval on the logarithms."""
    return _exponential(difference([*map(math.log, above)], [*map(math.log, below)], comparisons))


def paired_ratio(above: Sequence[float], below: Sequence[float], comparisons: int = 1) -> Estimate:
    """The same ratio, of times that were taken in pairs. What slowed both of a pair does not widen its interval."""
    return _exponential(paired_difference([*map(math.log, above)], [*map(math.log, below)], 0, comparisons))


def _exponential(logarithm: Estimate) -> Estimate:
    value, low, high = logarithm
    if low is None or high is None:
        return Estimate(math.exp(value))
    return Estimate(math.exp(value), math.exp(low), math.exp(min(high, 700)))
