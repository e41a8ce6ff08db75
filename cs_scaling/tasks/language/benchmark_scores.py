"""The evaluator of a benchmark: each answer's log-likelihood, and from those the accuracies and bits per byte."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from cs_scaling.runner import Columns
from cs_scaling.tasks.language.prompts import Prompts, Row
from cs_scaling.train.task import HostArrays, Predict

_SHORTEST = 128
"""Fused attention takes multiples of this."""


def padded_length(length: int, seq_len: int) -> int:
    """`seq_len`, a quarter of it, or a sixteenth and so on. Each is a compilation."""
    while seq_len % (4 * _SHORTEST) == 0 and seq_len // 4 >= length:
        seq_len //= 4
    return seq_len


def log_likelihoods(prompts: Prompts, seq_len: int, masked: bool, predict: Predict) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of each item: that of its answer, and for a greedy benchmark whether decoding gives it."""
    pairs = prompts.rows[-1].pair + 1
    totals, decoded = np.zeros(pairs), np.ones(pairs, bool)
    by_length: dict[int, list[Row]] = defaultdict(list)
    for row in prompts.rows:
        by_length[padded_length(len(row.tokens) - 1, seq_len)].append(row)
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
    name: str, prompts: Prompts, seq_len: int, masked: bool, predict: Predict, outputs: Path | None
) -> Columns:
    """Means over the items. A tie for first place shares the credit, so that the order of choices never counts."""
    totals, decoded = log_likelihoods(prompts, seq_len, masked, predict)
    scores, start = [], 0
    for item in prompts.file.items:
        own, answers = totals[start : start + len(item.pairs)], [answer for _, answer in item.pairs]
        tops = [each == each.max() for each in (own, own / list(map(len, answers)))]
        right = [decoded[start] * top[item.gold] / max(top.sum(), 1) for top in tops]
        scores.append([*right, -own[item.gold] / math.log(2) / len(f" {answers[item.gold]}".encode())])
        start += len(item.pairs)
    means = np.mean(scores, axis=0).tolist()
    return {f"{name}.{column}": mean for column, mean in zip(("acc", "acc_norm", "bpb"), means, strict=True)}
