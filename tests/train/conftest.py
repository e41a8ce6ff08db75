import numpy as np
import pytest

from cs_scaling.train.checkpoints import load_weights


@pytest.fixture
def stored():
    """A finished run's weights and its loss at every step."""

    def read(out, run_id):
        folder = out / "store" / run_id / "result" / "weights"
        return load_weights(folder), np.load(folder / "losses.npy")

    return read
