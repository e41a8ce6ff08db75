"""Testing a method on the user's own table: fit the smaller runs, and predict the larger."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from cs_scaling.laws.forms.base import Form, TooFewRunsError

REACHES = (1.5, 3.0, 10.0, 30.0)
"""Each fold hides the runs within this factor of the largest."""


def folds(rows: pd.DataFrame, form: Form, reaches: Sequence[float] = REACHES) -> Iterator[np.ndarray]:
    """The rows that each fold may see, for the distinct folds that leave enough to fit."""
    scale, sizes = form.scale(rows), {len(rows), 0}
    for reach in reaches:
        seen = scale <= scale.max() / reach * 1.01
        if seen.sum() in sizes:
            continue
        sizes.add(seen.sum())
        try:
            form.check(rows[seen])
        except TooFewRunsError:
            continue
        yield seen
