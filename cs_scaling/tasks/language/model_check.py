"""`check_model`: the faults of a user's own model that training would not show."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from cs_scaling.config import tracing
from cs_scaling.config.models import Model
from cs_scaling.config.optimizers import MuonConfig, Optimizer
from cs_scaling.errors import InputError
from cs_scaling.models.kernels import Kernels
from cs_scaling.models.options import ForwardOptions
from cs_scaling.tasks.language.task import forward

_FLOPS_TOLERANCE = 0.05
_LEAK = 1e-5
"""Of the features' size: more than rounding moves them."""


def check_model(model: Model, optimizer: Optimizer | None = None, *, vocab_size: int = 256, seq_len: int = 16) -> str:
    """Run a small model on random tokens, and raise an `InputError` that lists all that is wrong with it.

    It looks for features that depend on later tokens, other rows or other documents; counts and FLOPs that the module
    does not bear out; and parameters that get no gradient, or no fitting place in `optimizer`, by default Muon.
    Without a fault, it returns the counts and where each parameter goes.
    """
    optimizer = optimizer or MuonConfig()
    problems: list[str] = []
    for check in (_counts, _leaks):
        try:
            problems += check(model, vocab_size, seq_len)
        except ValueError as error:
            problems.append(str(error))
    try:
        routing = optimizer.routing(infos := model.param_infos())
        tables = tracing.vocabulary_tables(model)
        problems += [
            f"{path} has a row for each token, and the role hidden, so Muon would orthogonalise it; make it embedding"
            for path in tables
            if path in infos and infos[path].role == "hidden"
        ]
    except ValueError as error:
        problems.append(str(error))
    if problems:
        raise InputError("\n  ".join([f"{type(model).__name__} has faults:", *dict.fromkeys(problems)]))
    return (
        f"{model.params(vocab_size):,} parameters for each token, {model.params_total(vocab_size):,} in all, and "
        f"{model.flops_per_token(vocab_size, seq_len):,.0f} FLOPs to train on a token.\n{routing}"
    )


def _counts(model: Model, vocab_size: int, seq_len: int) -> Iterator[str]:
    Model.check_counts(model, vocab_size)
    stated, traced = model.flops_per_token(vocab_size, seq_len), Model.flops_per_token(model, vocab_size, seq_len)
    if abs(stated / traced - 1) > _FLOPS_TOLERANCE:
        yield f"flops_per_token is {stated:,.0f}, and the module's matrix products come to {traced:,.0f}"


def _leaks(model: Model, vocab_size: int, seq_len: int) -> Iterator[str]:
    """Weights are moved off their start, where a matrix of zeros would hide all that comes before it."""
    module, random = tracing.flat_module(model, vocab_size), np.random.default_rng(0)
    params = {
        path: np.asarray(array) + random.normal(0, 0.2, array.shape).astype(array.dtype)
        for path, array in jax.jit(module.init)(jax.random.key(0)).items()
    }
    tokens_BT, spans = random.integers(vocab_size, size=(2, seq_len)), model.spans(None)[0]
    times_T, cut = np.arange(seq_len), seq_len // 2

    def features(params: dict, tokens_BT: np.ndarray, documents_BT: np.ndarray | None, scan: bool = False) -> jax.Array:
        options = ForwardOptions(documents_BT, Kernels(scan=scan), spans)  # type: ignore[arg-type]
        return forward(module.bind(params), tokens_BT, options)[0].astype(np.float32)  # type: ignore[arg-type]

    compiled: Callable[..., jax.Array] = jax.jit(features, static_argnames="scan")

    def moved(changed_BT: np.ndarray, documents_BT: np.ndarray | None = None, scan: bool = False) -> np.ndarray:
        """Whether the features at each place follow a change of these tokens."""
        other_BT = (tokens_BT + changed_BT) % vocab_size
        before, after = (np.asarray(compiled(params, each, documents_BT, scan=scan)) for each in (tokens_BT, other_BT))
        return np.abs(after - before).max(axis=-1) > _LEAK * np.abs(before).max()

    for scan in (False, True):
        if leak := next((t for t in times_T[1:] if moved(times_T == t, scan=scan)[:, :t].any()), None):
            yield f"it sees the future: token {leak} changes the features of earlier tokens, so its loss is too low"
            break
    if moved(np.array([[1], [0]]))[1].any():
        yield "one row of a batch changes another's features, so a run would depend on its micro-batches and mesh"
    if moved(times_T < cut, np.tile(times_T >= cut, (2, 1)).astype(np.int32))[:, cut:].any():
        yield "it ignores options.documents_BT, so under mask_documents a document would still see the one before it"
    direction = random.normal(size=(*tokens_BT.shape, model.hidden_size))
    gradients = jax.jit(jax.grad(lambda params: (features(params, tokens_BT, None) * direction).sum()))(params)
    for path, gradient in gradients.items():
        if not np.isfinite(gradient).all():
            yield f"the gradient of {path} is not finite"
        elif path != "head" and not np.any(gradient):
            yield f"{path} gets no gradient: it is counted, and never trained"
