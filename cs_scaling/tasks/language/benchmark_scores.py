"""The evaluator of a benchmark: each answer's log-likelihood, and from those the accuracies and bits per byte."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cs_scaling.runner import Columns
from cs_scaling.tasks.language.prompts import Prompts, Row
from cs_scaling.train.task import HostArrays, Predict


def padded_lengths(seq_len: int, attention: str) -> list[int]:
    """`seq_len`, a quarter of it, a sixteenth and so on, shortest first. Each is a compilation."""
    multiple, lengths = 32 if attention == "plain" else 128, [seq_len]  # fused attention takes no others
    while lengths[0] % (4 * multiple) == 0:
        lengths.insert(0, lengths[0] // 4)
    return lengths


def log_likelihoods(
    prompts: Prompts, lengths: Sequence[int], masked: bool, predict: Predict
) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of each item: that of its answer, and for a greedy benchmark whether decoding gives it."""
    pairs = prompts.rows[-1].pair + 1
    totals, decoded = np.zeros(pairs), np.ones(pairs, bool)
    by_length: dict[int, list[Row]] = defaultdict(list)
    for row in prompts.rows:
        by_length[lengths[bisect_left(lengths, len(row.tokens) - 1)]].append(row)
    for length, rows in by_length.items():
        tokens = np.zeros((len(rows), length + 1), np.int32)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row.tokens)] = row.tokens
        batch: HostArrays = {"tokens": tokens} | ({"documents": np.zeros_like(tokens)} if masked else {})
        predicted = predict(batch | ({"greedy": np.ones(len(rows), bool)} if prompts.file.is_greedy else {}))
        for number, row in enumerate(rows):
            answer = slice(row.first - 1, len(row.tokens) - 1)
            totals[row.pair] -= predicted["loss"][number, answer].sum(dtype=np.float64)
            if prompts.file.is_greedy:
                decoded[row.pair] &= np.array_equal(predicted["likeliest"][number, answer], row.tokens[row.first :])
    return totals, decoded


def score_benchmark(
    name: str, prompts: Prompts, lengths: Sequence[int], masked: bool, predict: Predict, outputs: Path | None
) -> Columns:
    """Means over the items. A tie for first place shares the credit, so that the order of choices never counts."""
    totals, decoded = log_likelihoods(prompts, lengths, masked, predict)
    scores, start = [], 0
    for item in prompts.file.items:
        own, answers = totals[start : start + len(item.pairs)], [answer for _, answer in item.pairs]
        tops = [each == each.max() for each in (own, own / list(map(len, answers)))]
        right = [decoded[start] * top[item.gold] / max(top.sum(), 1) for top in tops]
        scores.append([*right, -own[item.gold] / math.log(2) / len(f" {answers[item.gold]}".encode())])
        start += len(item.pairs)
    means = np.mean(scores, axis=0).tolist()
    return {f"{name}.{column}": mean for column, mean in zip(("acc", "acc_norm", "bpb"), means, strict=True)}
