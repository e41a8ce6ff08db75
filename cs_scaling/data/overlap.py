"""How much of a validation set also stands in the training data."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cs_scaling.data.order import key_of, permute
from cs_scaling.data.stream import Stream

OVERLAP_VERSION = 1
_STRETCHES, _STRETCH_TOKENS = 64, 2**13
_PASSAGES_PER_READ = 2**15


def passage_length(vocab_size: int) -> int:
    """A match of this many tokens, about 20 words, is no coincidence."""
    return 100 if vocab_size <= 512 else 32


def measure_overlap(
    train: Sequence[Stream], validation: Sequence[Stream], length: int, report: Callable[[float], None]
) -> list[float]:
    """For each validation stream, the fraction of its tokens within a passage of `length` that training also has.

    All the training data is cut into passages, and each is looked up among the passages at every position of a
    sample of validation. So a shared text is found for certain if it is twice as long, and its ends may be missed.
    """
    factors = (2 * permute(np.arange(length), 2**62, key_of("overlap")) + 1).astype(np.uint64)
    samples = [[_hash_everywhere(stretch, factors) for stretch in _sample(each, length)] for each in validation]
    if not any(samples):
        return [0.0] * len(validation)
    wanted = np.unique(np.concatenate([hashes for sample in samples for hashes in sample]))
    found = np.zeros(len(wanted), bool)
    done, total, step = 0, sum(map(len, train)), length * _PASSAGES_PER_READ
    for stream in train:
        for start in range(0, len(stream), step):
            tokens = stream.read(start, step)
            passages = tokens[: len(tokens) // length * length].reshape(-1, length)
            hashes = np.sort(passages.astype(np.uint64) @ factors)  # sorted, the look-ups stay in the processor's cache
            places = np.minimum(wanted.searchsorted(hashes), len(wanted) - 1)
            found[places[wanted[places] == hashes]] = True
            done += len(tokens)
            report(done / total)

    def covered(hashes: np.ndarray) -> np.ndarray:
        return np.convolve(np.isin(hashes, wanted[found]), np.ones(length)) > 0

    return [float(np.concatenate(list(map(covered, sample))).mean()) if sample else 0.0 for sample in samples]


def _sample(stream: Stream, length: int) -> list[np.ndarray]:
    if len(stream) <= _STRETCHES * _STRETCH_TOKENS:
        return [stream.read(0, len(stream))] if len(stream) >= length else []
    return [stream.read(number * len(stream) // _STRETCHES, _STRETCH_TOKENS) for number in range(_STRETCHES)]


def _hash_everywhere(tokens: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return sliding_window_view(tokens.astype(np.uint64), len(factors)) @ factors
