"""A benchmark's items as rows of tokens to score. Planning makes these too, so that every item is checked first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from cs_scaling.data.benchmarks import BenchmarkFile, Item
from cs_scaling.data.order import key_of, permute
from cs_scaling.data.vocabulary import Vocabulary
from cs_scaling.errors import InputError

PROMPTS_VERSION = 1
"""Part of the score key. Raise it when any score would change."""


@dataclass(frozen=True)
class Row:
    """`tokens[first:]` are scored, and count for the pair with this number among all the items' pairs."""

    tokens: np.ndarray
    first: int
    pair: int


@dataclass(frozen=True, eq=False)
class Prompts:
    file: BenchmarkFile
    rows: tuple[Row, ...]
    cut_items: int
    """How many lost the start of their context."""


@lru_cache(maxsize=64)
def make_prompts(file: BenchmarkFile, shots: int, vocabulary: Vocabulary, seq_len: int, masked: bool) -> Prompts:
    """An item starts as a document did: after the separator, unless documents were `masked` from each other."""
    if vocabulary.definition is None:
        raise InputError(f"{file.path}: a benchmark is text, so give the data the tokenizer that made its tokens.")
    if shots >= len(file.items):
        raise InputError(f"{file.path}: {shots} shots need more than its {len(file.items)} items.")
    contexts, wholes = [], []
    for number, item in enumerate(file.items):
        examples = "".join(f"{_solved(file.items[other])}\n\n" for other in _others(number, len(file.items), shots))
        contexts += [examples + context for context, _ in item.pairs]
        wholes += [f"{examples}{context} {answer}" for context, answer in item.pairs]
    encode = vocabulary.encoder()
    encoded = iter(enumerate(zip(encode(contexts), encode(wholes), strict=True)))
    rows, cut_items = [], 0
    for item in file.items:
        whole = []
        for _, (pair, (context, tokens)) in zip(item.pairs, encoded, strict=False):
            first = _shared(context, tokens)
            if vocabulary.end_of_text is not None and not (masked and first):
                tokens, first = np.concatenate([[vocabulary.end_of_text], tokens]), first + 1
            if not 0 < first < len(tokens):
                lacking = "answer" if first else "context, and the tokenizer has no token to begin a document"
                raise InputError(f"{file.path}, line {item.line}: no token is left of its {lacking}.")
            whole.append(Row(tokens, first, pair))
        excess = max(len(row.tokens) for row in whole) - seq_len - 1
        cut = max(0, min(excess, min(row.first for row in whole) - max(1, seq_len // 2)))
        rows += [part for row in whole for part in _windows(row.tokens[cut:], row.first - cut, row.pair, seq_len)]
        cut_items += excess > 0
    return Prompts(file, tuple(rows), cut_items)


def _solved(item: Item) -> str:
    return " ".join(item.pairs[item.gold])


def _others(number: int, count: int, shots: int) -> Sequence[int]:
    """The examples for an item, which depend on its place in the file alone."""
    drawn = permute(np.arange(shots), count - 1, key_of(f"shots {number}")) if shots else np.arange(0)
    return (drawn + (drawn >= number)).tolist()


def _shared(context: np.ndarray, whole: np.ndarray) -> int:
    """How many tokens both begin with. So a token that spans the join counts as the answer's."""
    length = min(len(context), len(whole))
    return int(np.argmin(np.append(context[:length] == whole[:length], False)))


def _windows(tokens: np.ndarray, first: int, pair: int, seq_len: int) -> Iterator[Row]:
    """One row or, for an answer too long for that, several that each begin with half a row of what came before."""
    start = 0
    while first < len(tokens):
        if first > start + seq_len:
            start = first - max(1, seq_len // 2)
        yield Row(tokens[start : start + seq_len + 1], first - start, pair)
        first = start + seq_len + 1
