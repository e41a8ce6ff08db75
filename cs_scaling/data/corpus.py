"""What a trainer sees of the data: facts for planning, shuffled training rows and fixed validation rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cs_scaling.config.base import digest
from cs_scaling.data.byte_counts import ByteCounts
from cs_scaling.data.order import interleave, shares_of, shuffled_windows
from cs_scaling.data.stream import Rows, Stream
from cs_scaling.data.vocabulary import Vocabulary
from cs_scaling.errors import InputError
from cs_scaling.io.bucket_path import AnyPath


@dataclass(frozen=True)
class CorpusFacts:
    """What planning needs to know. In a dry run, what cannot be known without preparing the data is None."""

    vocab_size: int
    train_fingerprint: str | None = None
    """Covers all that decides the tokens of the training batches, and nothing else."""
    validation_fingerprint: str | None = None
    vocabulary_fingerprint: str | None = None
    """Covers what each token spells."""
    train_tokens: int | None = None
    """Unique tokens, after the cap."""
    warnings: tuple[str, ...] = ()
    epoch_tokens: float | None = None
    """After training on this many tokens, some source starts to repeat."""
    overlap: tuple[tuple[str, float], ...] = ()
    """For each validation set, the fraction of it that was also found in the training data."""
    end_of_text: int | None = None
    train_indexes: tuple[str, ...] = ()
    """Hashes of the indexes that tell the documents of token files apart."""
    validation_indexes: tuple[str, ...] = ()
    unspelt_sets: tuple[str, ...] = ()
    """The validation sets that have no bits per byte, since unknown tokens stand for some of their text."""
    blend: tuple[tuple[str, float], ...] = ()
    """If the headline is a weighted mean of the validation sets: their names, and weights that add up to 1."""
    source_tokens: tuple[int, ...] = ()
    """How many tokens each source has to train on."""

    def batch_fingerprint(self, documents: bool) -> str | None:
        """What a run's id takes of the data. The separator counts only where rows come with their documents."""
        if documents and self.train_fingerprint is not None:
            return digest(self.train_fingerprint, self.end_of_text, *self.train_indexes)
        return self.train_fingerprint

    def score_fingerprint(self, documents: bool) -> str | None:
        """What a run's score key takes of the data."""
        if documents and self.validation_indexes:
            return digest(self.validation_fingerprint, *self.validation_indexes)
        return self.validation_fingerprint

    def epochs(self, tokens: float) -> float | None:
        """How often a run of this length passes over the data; in a mixture, over its most repeated source."""
        return None if self.epoch_tokens is None else tokens / self.epoch_tokens


@dataclass(frozen=True)
class Part:
    """A stream's place in a training mixture or in a validation set."""

    stream: Stream
    label: str
    """Names its files in messages."""
    weight: float = 1.0


@dataclass(frozen=True, eq=False)
class Corpus:
    """Prepared data. Make one with `open_corpus`."""

    facts: CorpusFacts
    _vocabulary: Vocabulary
    _train: Sequence[Part]
    _validation: Mapping[str, Sequence[Part]]

    def train_rows(self, seed: int, indices: np.ndarray, seq_len: int, documents: bool = False) -> Rows:
        """These rows of an endless stream of shuffled windows. Each depends on seed, number and seq_len alone."""
        self._check_training(seq_len, documents)
        indices = np.asarray(indices, np.int64)
        if indices.ndim != 1 or (indices < 0).any():
            raise ValueError("indices must be a one-dimensional array of row numbers from 0 up")
        entries, rows = [], []
        dealt = interleave(indices, shares_of([part.weight for part in self._train]))
        for number, (part, (served, own)) in enumerate(zip(self._train, dealt, strict=True)):
            windows = shuffled_windows(own, part.stream.windows(seq_len), f"seed {seed} source {number}")
            rows.append(part.stream.rows(windows * seq_len, seq_len + 1, documents))
            entries.append(served)
        return _joined(rows, np.argsort(np.concatenate(entries), kind="stable"))

    def validation_rows(self, tokens: int, seq_len: int, documents: bool = False) -> dict[str, Rows]:
        """For each set, ceil(tokens / seq_len) rows spread evenly over it, or all it has. The first is the headline."""
        self.check(seq_len, documents)
        wanted = -(-tokens // seq_len)
        return {name: _spread(parts, wanted, seq_len, documents) for name, parts in self._validation.items()}

    def check(self, seq_len: int, documents: bool = False) -> None:
        """Raise InputError unless the corpus can serve such rows."""
        self._check_training(seq_len, documents)
        for name, parts in self._validation.items():
            cure = "Use a shorter seq_len, more data, or a larger set under `validation`."
            for part in parts:
                _require_rows(part, seq_len, documents, f"the validation set {name!r}", cure)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @property
    def train_streams(self) -> list[Stream]:
        return [part.stream for part in self._train]

    def token_files(self) -> set[AnyPath]:
        """Where the rows are read from."""
        parts = [*self._train, *(part for each in self._validation.values() for part in each)]
        return {shard.tokens.path for part in parts for shard in part.stream.shards}

    def token_bytes(self) -> list[bytes] | None:
        """Each token's bytes, empty for a special token; None without a tokenizer."""
        return self._vocabulary.token_bytes()

    def byte_counts(self) -> ByteCounts | None:
        """How many bytes of text the tokens stand for; None without a tokenizer."""
        return ByteCounts.of(self._vocabulary)

    def tokenizer_json(self) -> str | None:
        """A Hugging Face tokenizer.json that gives the same ids; None without a tokenizer."""
        return self._vocabulary.tokenizer_json()

    @property
    def end_of_text(self) -> int | None:
        """The token that follows each document, if there is one."""
        return self._vocabulary.end_of_text

    def _check_training(self, seq_len: int, documents: bool) -> None:
        cure = "Use a shorter seq_len, more data, or a higher unique_tokens."
        for part in self._train:
            _require_rows(part, seq_len, documents, "the training data", cure)


def _require_rows(part: Part, seq_len: int, documents: bool, role: str, cure: str) -> None:
    if part.stream.windows(seq_len) == 0:
        raise InputError(
            f"{part.label}: {role} has {len(part.stream):,} tokens, "
            f"but one row at seq_len {seq_len:,} takes {seq_len + 1:,}. {cure}"
        )
    if documents and not part.stream.has_documents:
        raise InputError(
            f"{part.label}: masking at document boundaries needs the token that separates documents. "
            "Give the data an end_of_text, or a tokenizer that has one."
        )


def _spread(parts: Sequence[Part], wanted: int, seq_len: int, documents: bool) -> Rows:
    """A blend keeps its proportions, so it has fewer rows than wanted once any of its parts runs out."""
    wanted = min(wanted, *(max(len(parts), round(part.stream.windows(seq_len) / part.weight)) for part in parts))
    rows = []
    dealt = interleave(np.arange(wanted), shares_of([part.weight for part in parts]))
    for part, (served, _) in zip(parts, dealt, strict=True):
        windows = part.stream.windows(seq_len)
        count = min(len(served), windows)
        middles = (2 * np.arange(count) + 1) * windows // max(1, 2 * count)
        rows.append(part.stream.rows(middles * seq_len, seq_len + 1, documents))
    return _joined(rows, slice(None))


def _joined(rows: Sequence[Rows], order: np.ndarray | slice) -> Rows:
    if len(rows) == 1:
        return rows[0]
    segments = [each.segments for each in rows if each.segments is not None]
    tokens = np.concatenate([each.tokens for each in rows])
    return Rows(tokens[order], np.concatenate(segments)[order] if segments else None)
