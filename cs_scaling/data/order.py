"""The order of training rows, as pure functions of a row's number. Nothing here grows with the corpus."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

ORDER_VERSION = 1
"""Part of every training fingerprint. Raise it when any row's place changes."""

_ROUNDS = 8
_SHARE_BITS = 30


def key_of(label: str) -> np.ndarray:
    """A permutation's key, made from text so that seeds of any size and sign serve."""
    return np.frombuffer(hashlib.sha256(label.encode()).digest()[:8], "<u8")


def _scramble(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def permute(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where a pseudo-random permutation of range(size) sends `places`; one key for all, or one for each.

    A Feistel network permutes a square that covers `size`. A value that lands outside is sent through again until it
    is inside, which is still a permutation (Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002).
    """
    side = max(4, math.isqrt(size - 1) + 1)
    values = places.astype(np.uint64)
    keys = np.broadcast_to(keys, values.shape)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], side)
        round_keys = keys[pending]
        for _ in range(_ROUNDS):
            round_keys += 0x9E3779B97F4A7C15
            left, right = right, (left + (_scramble(right ^ round_keys) >> 1)) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def shuffled_windows(indices: np.ndarray, windows: int, label: str) -> np.ndarray:
    """The window that each row of an endless stream shows: all of them once an epoch, in a new order each time."""
    epochs, places = np.divmod(indices, windows)
    return permute(places, windows, _scramble(_scramble(epochs.astype(np.uint64)) ^ key_of(label)))


def shares_of(weights: Sequence[float]) -> list[int]:
    """Each source's share, in units of 2^-30, of the rows that the sources before it left."""
    relative = [weight / max(weights) for weight in weights]
    return [round(weight / math.fsum(relative[number:]) * 2**_SHARE_BITS) for number, weight in enumerate(relative)]


def interleave(indices: np.ndarray, shares: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each source, which entries of `indices` it serves, and their numbers in its own stream.

    Each source takes evenly spaced rows, so every batch has the mixture's proportions, not only their average.
    """
    entries = np.arange(len(indices))
    for share in shares:
        before = _rows_taken(indices, share)
        taken = _rows_taken(indices + 1, share) > before
        yield entries[taken], before[taken]
        entries, indices = entries[~taken], (indices - before)[~taken]


def rows_dealt(rows: int, shares: Sequence[int]) -> Iterator[int]:
    """How many of the first so many rows each source serves."""
    for share in shares:
        yield (taken := (rows * share + 2 ** (_SHARE_BITS - 1)) >> _SHARE_BITS)
        rows -= taken


def _rows_taken(rows: np.ndarray, share: int) -> np.ndarray:
    high, low = rows >> _SHARE_BITS, rows & (2**_SHARE_BITS - 1)  # in two halves, so that no product overflows
    return high * share + ((low * share + 2 ** (_SHARE_BITS - 1)) >> _SHARE_BITS)
