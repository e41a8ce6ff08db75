"""Synthetic ladders with a known law."""

import numpy as np
import pandas as pd

TRUTH = {"E": 1.7, "A": 420.0, "B": 1100.0, "alpha": 0.33, "beta": 0.31}


def chinchilla(params, tokens):
    return 1.7 + 420 / params**0.33 + 1100 / tokens**0.31


def ladder(loss=chinchilla, *, sizes=5, lengths=5, noise=0.0, seed=0, smallest=(2e7, 5e8)):
    size, length = (axis.ravel() for axis in np.indices((sizes, lengths)))
    params, tokens = smallest[0] * 2.0**size, smallest[1] * 2.0**length
    luck = np.exp(np.random.default_rng(seed).normal(0, noise, len(size)))
    return pd.DataFrame({"params": params, "tokens": tokens, "loss": loss(params, tokens) * luck})


def best_size(flops):
    """Hoffmann et al.'s closed form for TRUTH."""
    return (0.33 * 420 / (0.31 * 1100)) ** (1 / 0.64) * (flops / 6) ** (0.31 / 0.64)


def isoflop_runs(budgets=(1e18, 1e19, 1e20, 1e21), factors=(0.2, 0.45, 0.9, 2, 4.5)):
    runs = pd.DataFrame([(c, best_size(c) * f) for c in budgets for f in factors], columns=["flops", "params"])
    return runs.assign(loss=chinchilla(runs["params"], runs["flops"] / 6 / runs["params"]))


def with_rates(runs, rates=(0.5, 1, 2), best=1e-3):
    """Each run at several multiples of the best rate, with a loss that is worse on both sides of it."""
    tried = [runs.assign(lr=best * rate, loss=runs["loss"] * (1 + 0.02 * np.log2(rate) ** 2)) for rate in rates]
    return pd.concat(tried, ignore_index=True)
