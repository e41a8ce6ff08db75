"""A language run's stages as the trainer's phases, worked out without JAX."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from cs_scaling.config.training import TrainingConfig
from cs_scaling.models.options import Span, Spans
from cs_scaling.train.task import Phase

LOGITS_PER_ROW = 2**23
"""The most logits of a row that exist at once. Each piece passes over the head's gradient, so smaller would be slow."""


@dataclass(frozen=True)
class Shape:
    seq_len: int
    spans: Spans


def _stages(config: TrainingConfig) -> Iterator[tuple[int, int, int, Shape]]:
    """The start, stop, batch in tokens and shape of each stage that has any steps."""
    table = [(0, config.total_optimizer_steps, config.step_tokens, config.row_tokens)]
    if config.stages:
        stages = zip(config.stages.boundaries, config.stages.stages, strict=True)
        table = [(start, stop, stage.batch_tokens, stage.seq_len) for (start, stop), stage in stages]
    for (start, stop, tokens, seq_len), spans in zip(table, config.model.spans(config.stages), strict=True):
        if start < stop:
            yield start, stop, tokens, Shape(seq_len, spans)


def make_phases(config: TrainingConfig, vocab_size: int, fused_attention: bool) -> Iterator[Phase]:
    for start, stop, tokens, shape in _stages(config):
        seq_len, spans = shape.seq_len, shape.spans
        windows = (_reach(spans[0], seq_len), _reach(spans[1], seq_len)) if spans else None
        flops = tokens * config.model.flops_per_token(vocab_size, seq_len, windows)
        logits = vocab_size * seq_len / loss_pieces(seq_len, vocab_size)
        row_bytes = config.model.activation_bytes(seq_len, fused_attention) + 12 * logits
        if activations := config.model.activations(seq_len, fused_attention):
            # The logits are float32, and their gradient is in the model's precision.
            activations = replace(activations, logits=logits * (8 if config.model.compute_dtype == "float32" else 6))
        yield Phase(start, stop, -(-tokens // seq_len), tokens, flops, row_bytes, shape, activations=activations)


def _reach(span: Span, seq_len: int) -> int:
    return seq_len if span.window is None else span.window


def validation_shape(config: TrainingConfig) -> Shape:
    """Validation sees what the last step saw, but for the table's wider final window, which has no YaRN update."""
    shape, stages = list(_stages(config))[-1][-1], config.stages
    if stages is None or stages.final_long_window is None:
        return shape
    short, long = shape.spans
    return replace(shape, spans=(short, replace(long, window=stages.final_long_window * stages.window_unit)))


def loss_pieces(seq_len: int, vocab_size: int) -> int:
    """In how many pieces the loss takes a row. It is a power of two, so that a usual length needs no padding."""
    fewest = math.ceil(seq_len * vocab_size / LOGITS_PER_ROW)
    return min(seq_len, 2 ** math.ceil(math.log2(fewest)))


def windows_read(phase: Phase, longest: int) -> int:
    """How many windows of the longest length a phase cuts its rows from."""
    rows_per_window = longest // cast(Shape, phase.shape).seq_len
    return -(-(phase.stop - phase.start) * phase.rows // rows_per_window)
