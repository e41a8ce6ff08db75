"""What training rows cost: on the default corpus, and at any step over 100 billion tokens.

    python experiments/batch_order.py

The large corpus is synthetic: 1,000 sparse shards of zeros, put together without the pass that hashes them. So its
figures hold the order, the split and the mapping of files, but no disk's latency.
"""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from cs_scaling.config.data import PythonSource
from cs_scaling.data import Corpus, CorpusFacts, open_corpus
from cs_scaling.data.corpus import Part
from cs_scaling.data.order import shuffled_windows
from cs_scaling.data.split import hold_out
from cs_scaling.data.stream import FileArray, Shard, Stream
from cs_scaling.data.vocabulary import Vocabulary


def cpu_seconds(function, *arguments):
    times = []
    for _ in range(7):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return statistics.median(times)


def default_corpus(folder):
    corpus = open_corpus(PythonSource(), folder)
    print(f"python_source: {corpus.facts.train_tokens:,} tokens, overlap {dict(corpus.facts.overlap)}")
    print(f"opening it again: {cpu_seconds(open_corpus, PythonSource(), folder) * 1e3:.0f} ms")
    for seq_len in (64, 2048):
        for documents in (False, True):
            seconds = cpu_seconds(corpus.train_rows, 0, np.arange(4096), seq_len, documents)
            print(f"4,096 rows of {seq_len}, documents={documents}: {4096 * seq_len / seconds / 1e6:.0f}M tokens/s")


def huge_corpus(folder):
    shards = []
    for number in range(1000):
        path = folder / f"{number}.bin"
        with path.open("wb") as file:
            file.truncate(200_000_000)
        shards.append(Shard(FileArray(path, "<u2", 100_000_000, content=str(number))))
    train = hold_out(Stream.of(shards)).train
    corpus = Corpus(CorpusFacts(50257), Vocabulary(50257), [Part(train, "synthetic")], {})
    for step in (0, 50_000, 10**7, 10**9):
        rows = step * 512 + np.arange(512)
        order = cpu_seconds(shuffled_windows, rows, train.windows(2048), "seed 0")
        batch = cpu_seconds(corpus.train_rows, 0, rows, 2048)
        print(f"100B tokens, step {step:,}, 512 rows of 2,048: order {order * 1e3:.2f} ms, batch {batch * 1e3:.0f} ms")
    tracemalloc.start()
    corpus.train_rows(0, rows, 2048)
    print(f"peak allocation for a batch: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        default_corpus(Path(scratch, "cache"))
        huge_corpus(Path(scratch))
