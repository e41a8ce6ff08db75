"""A small BPE, trained on a sample of the corpus in bounded memory.

Its tokens are part of a run's id, so a change to any rule or number here moves the ids of stored runs.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cs_scaling.data.cache import Cache
from cs_scaling.data.order import key_of, permute
from cs_scaling.data.split import cap
from cs_scaling.data.stream import Stream
from cs_scaling.data.vocabulary import BYTE_OF, END_OF_TEXT_NAMES, Vocabulary, byte_level_bpe

_BPE_VERSION = 2
_SAMPLE_BYTES = 32_000_000
_DISTINCT_BYTES = 4_000_000
_PIECE_BYTES = 2**14


def trained_vocabulary(texts: Sequence[Stream], weights: Sequence[float], size: int, cache: Cache) -> Vocabulary:
    """GPT-2's design, byte-level BPE within words and an end-of-text token, learnt from streams of bytes."""
    budget = min(_SAMPLE_BYTES, sum(map(len, texts)))
    samples = [cap(text, max(1, round(budget * weight))) for text, weight in zip(texts, weights, strict=True)]

    def train() -> list[Any]:
        cache.allow_preparing()
        from tokenizers import trainers

        tokenizer, end_of_text = byte_level_bpe(), END_OF_TEXT_NAMES[0]
        trainer = trainers.BpeTrainer(
            vocab_size=size, initial_alphabet=list(BYTE_OF), special_tokens=[end_of_text], show_progress=False
        )
        tokenizer.train_from_iterator(_pieces(samples, cache), trainer)
        return [size, tokenizer.token_to_id(end_of_text), tokenizer.to_str()]

    key = (_BPE_VERSION, size, [sample.fingerprint for sample in samples])
    return Vocabulary(*cache.remember("tokenizers", key, train))


def shortfall(trained: Vocabulary) -> list[str]:
    """A warning, if the text ran out of pairs to merge before the vocabulary was full."""
    learnt = len(json.loads(trained.definition or "")["model"]["vocab"])
    if learnt == trained.size:
        return []
    return [
        f"The text is enough for only {learnt:,} of the BPE's {trained.size:,} tokens. The others never occur, "
        "yet count as parameters; lower the tokenizer's vocab_size."
    ]


def _pieces(samples: Sequence[Stream], cache: Cache) -> Iterator[str]:
    """The samples in shuffled pieces, none across two documents, until they have shown enough different words.

    The trainer takes about 120 bytes of memory for each byte of a distinct word, and in a language that is written
    without spaces nearly every word is distinct.
    """
    places = [(sample, start) for sample in samples for start in range(0, len(sample), _PIECE_BYTES)]
    words: set[bytes] = set()
    distinct = 0
    for done, number in enumerate(permute(np.arange(len(places)), max(1, len(places)), key_of("bpe"))):
        cache.report("Training the tokenizer", done / len(places))
        sample, start = places[number]
        texts = [part.astype(np.uint8).tobytes() for part in sample.read_documents(start, _PIECE_BYTES)]
        yield from (text.decode(errors="ignore") for text in texts)
        new = {word for text in texts for word in text.split()} - words
        words |= new
        distinct += sum(map(len, new))
        if distinct >= _DISTINCT_BYTES:
            return
