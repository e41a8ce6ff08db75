"""On synthetic ladders with a known law, how often do the 90% intervals and ranges hold the truth?

python -m experiments.calibration [LADDERS]
"""

import sys

import numpy as np
import pandas as pd

from cs_scaling.laws import fit, forecast

TRUTH = {"E": 1.7, "A": 420.0, "B": 1100.0, "alpha": 0.33, "beta": 0.31}


def true_loss(params, tokens):
    return TRUTH["E"] + TRUTH["A"] / params ** TRUTH["alpha"] + TRUTH["B"] / tokens ** TRUTH["beta"]


def bent_loss(params, tokens):
    """A surface that none of the fitted forms can match: the truth plus a term in both N and D."""
    return true_loss(params, tokens) + 0.05 * (params / 1e8) ** 0.25 * (tokens / 2e9) ** -0.5


def ladder(random, *, sizes=6, lengths=6, noise=0.005, shared=0.0, trunks=0, truth=true_loss):
    """Sizes and lengths in factors of 2. Each size has `trunks` trunks, whose rows have `shared` noise."""
    size, length, trunk = (axis.ravel() for axis in np.indices((sizes, lengths, max(trunks, 1))))
    params, tokens, family = 2e7 * 2.0**size, 5e8 * 2.0**length, size * max(trunks, 1) + trunk
    luck = random.normal(0, noise, len(size)) + random.normal(0, shared, family.max() + 1)[family]
    runs = pd.DataFrame({"params": params, "tokens": tokens, "loss": truth(params, tokens) * np.exp(luck)})
    return runs.assign(trunk_id=family) if trunks else runs


def interval_coverage(ladders, resamples, **design):
    """The share of ladders in which each coefficient's interval holds its true value."""
    random, held = np.random.default_rng(0), []
    for seed in range(ladders):
        intervals = fit(ladder(random, **design), resamples=resamples, seed=seed).intervals
        held.append({name: low <= TRUTH[name] <= high for name, (low, high) in intervals.items()})
    return pd.DataFrame(held).mean()


def range_coverage(ladders, *, noise=0.005, shared=0.0, truth=true_loss, **design):
    """For new runs at 3, 10 and 100 times the largest compute: the share inside the range, and its half-width."""
    random, found = np.random.default_rng(1), []
    reach, shape = (axis.ravel() for axis in np.meshgrid([3.0, 10.0, 100.0], [0.7, 1, 1.4]))
    for _ in range(ladders):
        runs = ladder(random, noise=noise, shared=shared, truth=truth, **design)
        params, tokens = runs["params"].max() * reach**0.5 * shape, runs["tokens"].max() * reach**0.5 / shape
        observed = truth(params, tokens) * np.exp(random.normal(0, np.hypot(noise, shared), len(reach)))
        table = forecast(runs, at={"params": params, "tokens": tokens}).predictions
        inside, width = table["low"].le(observed) & table["high"].ge(observed), (table["high"] - table["low"]) / 2
        found.append(pd.DataFrame({"reach": reach, "inside": inside, "half_width": width / table["loss"]}))
    return pd.concat(found).groupby("reach").agg({"inside": "mean", "half_width": "median"})


DESIGNS = {
    "6 × 6, noise 0.5%": {},
    "5 × 5, noise 1.5%": {"sizes": 5, "lengths": 5, "noise": 0.015},
    "6 sizes × 3 trunks": {"trunks": 3, "noise": 0.003, "shared": 0.005},
    "5 sizes × 1 trunk": {"sizes": 5, "lengths": 5, "trunks": 1, "noise": 0.003, "shared": 0.005},
}

if __name__ == "__main__":
    count, percent = int(sys.argv[1]) if len(sys.argv) > 1 else 120, "{:.1%}".format
    table = pd.DataFrame({name: interval_coverage(count, 400, **design) for name, design in DESIGNS.items()})
    print(
        f"Coefficient intervals, {count} synthetic ladders each\n{table.T.to_string(float_format=percent)}", flush=True
    )
    designs = DESIGNS | {"6 × 6, wrong form": {"truth": bent_loss}}
    table = pd.concat({name: range_coverage(count // 2, **design) for name, design in designs.items()})
    print(f"\nForecast ranges, {count // 2} synthetic ladders each\n{table.unstack().to_string(float_format=percent)}")
