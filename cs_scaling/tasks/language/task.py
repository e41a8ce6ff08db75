"""The language task: rows of tokens in, cross-entropy out."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from cs_scaling.config.models import Model
from cs_scaling.config.tracing import flat_module
from cs_scaling.config.training import TrainingConfig
from cs_scaling.data import Corpus, Rows
from cs_scaling.models.experts import Routing
from cs_scaling.models.flat import FlatModule
from cs_scaling.models.kernels import Kernels
from cs_scaling.models.options import ForwardOptions
from cs_scaling.runner import Columns
from cs_scaling.tasks.language.benchmark_plan import prompts_for
from cs_scaling.tasks.language.benchmark_scores import padded_lengths, score_benchmark
from cs_scaling.tasks.language.expert_loads import load_columns
from cs_scaling.tasks.language.losses import Logits, future_targets, likeliest, prefix_table, weighted_cross_entropy
from cs_scaling.tasks.language.phases import Shape, loss_pieces, validation_shape, windows_read
from cs_scaling.train.task import Arrays, Evaluator, HostArrays, Phase, Predict, Task, TaskSpec


def flat_model(config: Model, vocab_size: int, will_untie: bool = False) -> FlatModule[Any]:
    def with_an_embedding(rngs: nnx.Rngs) -> Any:
        module: Any = config.build(vocab_size, rngs)
        module.embedding = nnx.Param(jnp.zeros(module.head.shape))  # it lies idle until the head is copied onto it
        return module

    return FlatModule(with_an_embedding) if will_untie else flat_module(config, vocab_size)


def forward(module: Any, tokens_BT: Array, options: ForwardOptions) -> tuple[Array, Routing | None]:
    """A module gives its features alone, unless it has experts."""
    found = module(tokens_BT, options)
    return found if isinstance(found, tuple) else (found, None)


class LanguageTask(Task):
    def __init__(self, config: TrainingConfig, spec: TaskSpec, corpus: Corpus, kernels: Kernels) -> None:
        self.config, self.phases, self.corpus, self.kernels = config, spec.phases, corpus, kernels
        self.first_window = spec.first_token // config.row_tokens
        self.vocab_size, self.validation_shape = corpus.facts.vocab_size, validation_shape(config)
        self.untie_step = config.stages.untie_step if config.stages else None
        self.model = flat_model(config.model, self.vocab_size, self.untie_step is not None)
        self.precision = "highest" if config.model.compute_dtype == "float32" else None
        self.loads_LE: np.ndarray | None = None
        """At the last scoring: each expert's load, as a multiple of an even share."""

    def init(self, key: Array) -> Arrays:
        return self.model.init(key)

    def batches(self, phase: Phase, steps: np.ndarray, rows: np.ndarray) -> HostArrays:
        # Every stage cuts its rows from windows of the longest length, so no stage repeats another's data.
        seq_len, longest = cast(Shape, phase.shape).seq_len, self.config.row_tokens
        earlier = sum(windows_read(other, longest) for other in self.phases if other.start < phase.start)
        earlier += self.first_window
        numbers = (steps[:, None] - phase.start) * phase.rows + np.minimum(rows, phase.rows - 1)
        windows, parts = np.divmod(numbers.ravel(), longest // seq_len)
        read = self.corpus.train_rows(self.config.seed, earlier + windows, longest, self.config.mask_documents)
        batch = _as_batch(read)
        if seq_len < longest:
            columns = parts[:, None] * seq_len + np.arange(seq_len + 1)
            batch = {name: np.take_along_axis(array, columns, axis=1) for name, array in batch.items()}
        lengths = np.clip(int(phase.step_tokens) - rows * seq_len, 0, seq_len).astype(np.int32)
        batch = {name: array.reshape(*numbers.shape, -1) for name, array in batch.items()}
        return batch | {"lengths": np.broadcast_to(lengths, numbers.shape)}

    def values(self, steps: np.ndarray) -> HostArrays:
        stages = self.config.stages
        if stages is None:
            return {}
        points = [stages.at(int(step)) for step in steps]
        depth = max(len(stages.at(phase.start).mtp_weights) for phase in self.phases)
        values = {"future": np.array([[*p.mtp_weights, *[0] * (depth - len(p.mtp_weights))] for p in points])}
        if self.config.predicts_prefixes:
            values["prefix"] = np.array([point.prefix_weight for point in points])
        if self.untie_step is not None:
            values["tied"] = steps <= self.untie_step
        return values

    def loss(self, params: Arrays, batch: Arrays, values: Arrays, phase: Phase) -> tuple[Array, Array]:
        next_BT = batch["tokens"][:, 1:]
        live_BT = jnp.arange(next_BT.shape[1]) < batch["lengths"][:, None]
        targets, weights = future_targets(next_BT, batch["lengths"], values.get("future", jnp.ones(1)))
        if "prefix" in values:
            prefix_BT = jnp.asarray(prefix_table(self.corpus.token_bytes() or []))[next_BT]
            targets = jnp.dstack([targets, prefix_BT])
            weights = jnp.dstack([weights, values["prefix"] * (live_BT & (prefix_BT >= 0))])
        shape, tied = cast(Shape, phase.shape), values.get("tied")
        features_BTD, routing = self._features(params, batch, shape, tied)
        total, each_BT = weighted_cross_entropy(*self._head(next_BT), features_BTD, params["head"], targets, weights)
        if routing:
            total += routing.penalty_B.mean(axis=0) @ batch["lengths"]
        return total / phase.step_tokens, jnp.sum(each_BT * live_BT) / phase.step_tokens

    def predict(self, params: Arrays, batch: Arrays) -> Arrays:
        """Each target's loss; and the likeliest token in its place, for a batch that has the key `greedy`."""
        next_BT, tied = batch["tokens"][:, 1:], self.untie_step is not None and not self.config.unties
        features_BTD, routing = self._features(params, batch, self.validation_shape, jnp.ones(()) if tied else None)
        head = (*self._head(next_BT), features_BTD, params["head"])
        found = {"loss": weighted_cross_entropy(*head, next_BT[..., None], jnp.ones((*next_BT.shape, 1)))[1]}
        if "greedy" in batch:
            found["likeliest"] = likeliest(*head)
        return found | ({"load": routing.load_BE.swapaxes(0, 1)} if routing else {})

    def _features(
        self, params: Arrays, batch: Arrays, shape: Shape, tied: Array | None
    ) -> tuple[Array, Routing | None]:
        documents_BT = batch["documents"][:, :-1] if "documents" in batch else None
        options = ForwardOptions(documents_BT, self.kernels, shape.spans, tied)
        return forward(self.model.bind(params), batch["tokens"][:, :-1], options)

    def _head(self, next_BT: Array) -> tuple[Logits, int]:
        """How features become logits, and in how many pieces such rows are taken."""
        model = self.config.model
        return partial(model.logits, self.vocab_size), loss_pieces(next_BT.shape[1], model.table_rows(self.vocab_size))

    def evaluators(self) -> Sequence[Evaluator]:
        config, lengths = self.config, padded_lengths(self.validation_shape.seq_len, self.kernels.attention)
        each = ((benchmark.name, prompts_for(benchmark, config, self.corpus)) for benchmark in config.benchmarks)
        return [self.score, *(partial(score_benchmark, *one, lengths, config.mask_documents) for one in each)]

    def score(self, predict: Predict, outputs: Path | None) -> Columns:
        """The cross-entropy and bits per byte on the first `eval_tokens` of each validation set."""
        config, counts = self.config, self.corpus.byte_counts()
        sets = self.corpus.validation_rows(config.eval_tokens, self.validation_shape.seq_len, config.mask_documents)
        scores: Columns = {}
        for name, rows in sets.items():
            predicted = predict(_as_batch(rows))
            nats = predicted["loss"].ravel()[: config.eval_tokens].astype(np.float64)
            if "load" in predicted and not scores:
                self.loads_LE = config.model.experts * predicted["load"].mean(axis=0)
            found: Columns = {"loss": float(nats.mean())}
            if name in self.corpus.facts.unspelt_sets:
                found["bits_per_byte"] = None
            elif counts is not None:
                found["bits_per_byte"] = counts.bits_per_byte(rows.tokens, nats)
            for column, value in found.items():
                scores.setdefault(column, value)  # the first set gives the headline
                if len(sets) > 1:
                    scores[f"{column}.{name}"] = value
        if blend := self.corpus.facts.blend:
            scores |= {
                column: _blended(scores, column, blend) for column in ("loss", "bits_per_byte") if column in scores
            }
        return scores | ({} if self.loads_LE is None else load_columns(self.loads_LE))

    def details(self, losses: np.ndarray) -> dict[str, Any]:
        return {} if self.loads_LE is None else {"expert_loads": self.loads_LE.astype(float).round(3).tolist()}

    def columns(self) -> Columns:
        return {"attention": self.kernels.attention}


def _as_batch(rows: Rows) -> HostArrays:
    return {"tokens": rows.tokens} | ({} if rows.segments is None else {"documents": rows.segments})


def _blended(scores: Columns, column: str, weights: Sequence[tuple[str, float]]) -> float | None:
    parts = [(scores.get(f"{column}.{name}", scores[column]), weight) for name, weight in weights]
    known = [weight * value for value, weight in parts if isinstance(value, float)]
    return sum(known) if len(known) == len(parts) else None
