"""How much of a validation set also stands in the training data, word for word or nearly."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cs_scaling.data.order import key_of, permute
from cs_scaling.data.stream import Reader, Stream

OVERLAP_VERSION = 2
_PASSAGES_PER_READ = 2**15
_FILTER_BITS = 23
_CHAIN = 8  # so many short passages, in order and close together, are a near-duplicate
_CHAIN_SPAN = 32  # in short passages
_DRIFT = 4  # in short passages: what insertions and deletions may shift a chain by
_LEAST_EDITED = 0.05  # of a set; less than this is boilerplate, which any corpus has


def passage_length(vocab_size: int) -> int:
    """A match of this many tokens, about 20 words, is no coincidence."""
    return 100 if vocab_size <= 512 else 32


def measure_overlap(
    train: Sequence[Stream], validation: Sequence[Stream], length: int, report: Callable[[float], None], read: Reader
) -> list[float]:
    """For each validation stream, the fraction of a sample's tokens that training also has.

    All the training data is cut into passages of `length`, and each is looked up among the passages at every position
    of the sample. So a shared text is found for certain if it is twice as long, and its ends may be missed. An edited
    copy has few such passages left, and is found by chains of shorter ones.
    """
    if sum(map(len, validation)) < length:
        return [0.0] * len(validation)
    samples = [np.concatenate(each.sample()) for each in validation]
    sample = np.concatenate(samples)
    long, short = Passages(sample, length), Passages(sample, min(length // 4, 16))
    found, near = np.zeros(len(long.hashes), bool), np.zeros(len(sample) + 1, np.int64)
    done, total, step = 0, sum(map(len, train)), length * _PASSAGES_PER_READ
    for stream in train:
        for start in range(0, len(stream), step):
            tokens = stream.read(start, step, read).astype(np.uint64)
            found[long.look_up(tokens)[1]] = True
            places, numbers = short.look_up(tokens)
            starts, ends = _chains(places, short.first_places[numbers], short.length)
            np.add.at(near, starts, 1)
            np.add.at(near, ends, -1)
            done += len(tokens)
            report(done / total)
    shared = np.zeros(len(sample) - length + 1)
    shared[long.places] = found[long.numbers]
    exactly = np.convolve(shared, np.ones(length)) > 0
    only_nearly = (near.cumsum()[:-1] > 0) & ~exactly
    sets = [slice(*edges) for edges in pairwise(accumulate(map(len, samples), initial=0))]
    fractions = [(float(exactly[each].mean()), float(only_nearly[each].mean())) for each in sets]
    return [exact + (edited if edited >= _LEAST_EDITED else 0) for exact, edited in fractions]


class Passages:
    """A sample's passages of one length, from every place. Those that are mostly a run, like padding, are left out."""

    def __init__(self, sample: np.ndarray, length: int) -> None:
        self.length = length
        self.factors = (2 * permute(np.arange(length), 2**62, key_of("overlap")) + 1).astype(np.uint64)
        changes = np.cumsum(np.diff(sample, prepend=sample[0]) != 0)
        self.places = np.flatnonzero(changes[length - 1 :] - changes[: 1 - length] >= length // 2)
        hashes = (sliding_window_view(sample.astype(np.uint64), length) @ self.factors)[self.places]
        self.hashes, firsts, self.numbers = np.unique(hashes, return_index=True, return_inverse=True)
        self.first_places = self.places[firsts]
        self.filter = np.zeros(2**_FILTER_BITS, bool)  # spares most passages the search
        self.filter[self.hashes >> (64 - _FILTER_BITS)] = True

    def look_up(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cut tokens into passages. For those that the sample has: where they start, and their numbers in `hashes`."""
        hashes = tokens[: len(tokens) // self.length * self.length].reshape(-1, self.length) @ self.factors
        likely = np.flatnonzero(self.filter[hashes >> (64 - _FILTER_BITS)])
        numbers = np.minimum(self.hashes.searchsorted(hashes[likely]), len(self.hashes) - 1)
        same = self.hashes[numbers] == hashes[likely]
        return likely[same] * self.length, numbers[same]


def _chains(in_train: np.ndarray, in_sample: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and ends of the sample's stretches whose passages stand in training at about the same distances."""
    shifts = (in_train - in_sample) // (_DRIFT * length)
    order = np.lexsort((in_sample, shifts))
    shifts, places = shifts[order], in_sample[order]
    first, last = slice(None, 1 - _CHAIN), slice(_CHAIN - 1, None)
    linked = (shifts[first] == shifts[last]) & (places[last] - places[first] < _CHAIN_SPAN * length)
    return places[first][linked], places[last][linked] + length
