"""Fitting a long table, such as one of loss curves, at about the cost of a short one."""

import numpy as np

LONG_TABLE, SAMPLE = 5000, 1000
"""Past the first number of rows, the search for where to start is made on the second."""
_FEWEST_RESAMPLES = 100


def is_long(count: int) -> bool:
    return count > LONG_TABLE


def sample_of(count: int) -> np.ndarray:
    """The numbers of the rows that stand for so many."""
    return np.sort(np.random.default_rng(0).permutation(count)[:SAMPLE]) if is_long(count) else np.arange(count)


def usual_resamples(default: int, count: int) -> int:
    """Fewer for a longer table. Each takes all its rows, since refits on a sample would widen the intervals."""
    return min(default, max(_FEWEST_RESAMPLES, default * LONG_TABLE // max(1, count)))
