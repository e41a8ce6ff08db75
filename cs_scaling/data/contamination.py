"""Which of a benchmark's items also stand in the training data."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cs_scaling.data.overlap import Passages
from cs_scaling.data.stream import Stream

_BLOCK_TOKENS = 2**20


def probe_length(vocab_size: int) -> int:
    """About ten words."""
    return 60 if vocab_size <= 512 else 12


def found_in(train: Sequence[Stream], probes: np.ndarray, report: Callable[[float], None]) -> np.ndarray:
    """For each row of `probes`, whether the streams have those very tokens.

    Wherever a probe stands, it holds one whole passage of half its length. Only around those is anything compared.
    """
    length = probes.shape[1]
    passages, wanted = Passages(probes.ravel(), length // 2), {row.tobytes() for row in probes.astype(np.uint64)}
    factors = np.concatenate([passages.factors, passages.factors**2 + 2])
    hashes, seen = np.unique(probes.astype(np.uint64) @ factors), set()
    done, total = 0, sum(map(len, train))
    for stream in train if len(passages.hashes) else ():
        for start in range(0, len(stream) - length + 1, _BLOCK_TOKENS):
            tokens = stream.read(start, _BLOCK_TOKENS + length).astype(np.uint64)
            starts = (passages.look_up(tokens)[0][:, None] - np.arange(length // 2 + 1)).clip(0, len(tokens) - length)
            windows = sliding_window_view(tokens, length)[starts.ravel()]
            seen |= wanted & {row.tobytes() for row in windows[np.isin(windows @ factors, hashes)]}
            done += len(tokens)
            report(done / total)
    return np.array([row.tobytes() in seen for row in probes.astype(np.uint64)])
