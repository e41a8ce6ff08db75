"""What planning knows of a run's benchmarks: their part of the score key, their columns, and warnings."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cs_scaling.config.base import digest
from cs_scaling.config.benchmarks import Benchmark
from cs_scaling.config.training import TrainingConfig
from cs_scaling.data import Corpus
from cs_scaling.data.benchmarks import BenchmarkFile, read_benchmark
from cs_scaling.data.cache import Cache
from cs_scaling.data.contamination import found_in, probe_length
from cs_scaling.runner import Columns
from cs_scaling.tasks.language.phases import validation_shape
from cs_scaling.tasks.language.prompts import PROMPTS_VERSION, Prompts, make_prompts
from cs_scaling.train.task import TaskSpec


def prompts_for(benchmark: Benchmark, config: TrainingConfig, corpus: Corpus) -> Prompts:
    seq_len, file = validation_shape(config).seq_len, read_benchmark(benchmark.path)
    return make_prompts(file, benchmark.shots, corpus.vocabulary, seq_len, config.mask_documents)


def with_benchmarks(config: TrainingConfig, spec: TaskSpec, corpus: Corpus | None, cache: Cache) -> TaskSpec:
    """Without the corpus, as in a dry run, the files are checked and not tokenized."""
    files = [(each, read_benchmark(each.path)) for each in config.benchmarks]
    key = digest(spec.score_key, PROMPTS_VERSION, sorted((each.name, each.shots, f.fingerprint) for each, f in files))
    columns: Columns = {}
    warnings = [warning for _, file in files for warning in file.warnings]
    for each, file in files:
        columns |= {f"{each.name}.chance": file.chance, f"{each.name}.items": len(file.items)}
        if corpus and (cut := prompts_for(each, config, corpus).cut_items):
            warnings.append(
                f"{file.path}: {cut:,} of its {len(file.items):,} items are longer than seq_len, so the start of their "
                "context is cut."
            )
        warnings += _contamination(file, corpus, cache) if corpus else ()
    return replace(spec, score_key=key, columns=spec.columns | columns, warnings=(*spec.warnings, *warnings))


def _contamination(file: BenchmarkFile, corpus: Corpus, cache: Cache) -> Iterator[str]:
    """An item is found by the last words of its context, or by the last words of context and right answer."""

    def search() -> list[int]:
        golds, length = [item.pairs[item.gold] for item in file.items], probe_length(corpus.facts.vocab_size)
        encoded = corpus.vocabulary.encoder()([text for gold in golds for text in (gold[0], " ".join(gold))])
        probes = {number: tokens[-length:] for number, tokens in enumerate(encoded) if len(tokens) >= length}
        if not probes:
            return []
        report = partial(cache.report, f"Searching the data for {file.path.name}")
        found = found_in(corpus.train_streams, np.stack(list(probes.values())), report)
        return sorted({number // 2 for number, is_found in zip(probes, found, strict=True) if is_found})

    key = file.fingerprint, corpus.vocabulary.fingerprint, [stream.fingerprint for stream in corpus.train_streams]
    if numbers := cache.remember("contamination", key, search):
        yield (
            f"{file.path}: the text of {len(numbers):,} of its {len(file.items):,} items occurs in the training data, "
            f"as that of line {file.items[numbers[0]].line} does. Its scores may be too good."
        )
