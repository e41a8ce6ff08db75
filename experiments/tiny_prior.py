"""Learn the forecast's prior for tiny ladders from real training, and score it on each corpus with that one left out.

    python -m experiments.tiny_prior [--out FOLDER] [NAME=PATH ...]

Each corpus gets its planned ladder for 5e12 FLOPs, and two runs at that budget. The embedded corpus always runs.
Running it again resumes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares
from scipy.stats import gmean

from cs_scaling import load_runs, plan, run_sweep
from cs_scaling.laws.members import run_weights
from cs_scaling.laws.prior import TINY_PRIOR, Prior
from cs_scaling.sweep.grid import load_grid
from experiments.forecast_benchmark import SHIPPED, Case, show
from experiments.whole_loop import at_budget

BUDGET, SIZES_BY_SEED = 5e12, {2: 143e3, 3: 212e3}


def trained(name, data, out):
    grid = plan(BUDGET, out / f"{name}.yaml", data=data, out=out).grid
    base = load_grid(grid).file.base
    large = [at_budget(base, params, BUDGET) | {"seed": seed} for seed, params in SIZES_BY_SEED.items()]
    ladder = run_sweep(grid, out, set={"target": None}, progress=False)
    tables = ladder, run_sweep({"name": f"{name}-large", "variants": large}, out, progress=False)
    return Case(name, 10, *map(load_runs, tables))


def prior_of(cases):
    """From one coupled law for all corpora, in which each has its own E, A and B. One ladder is too noisy for more."""
    tables = [pd.concat([case.rows, case.hidden], ignore_index=True) for case in cases]

    def residuals(logs):
        (alpha, beta, k), *own = np.exp(logs).reshape(-1, 3)
        for runs, (floor, a, b) in zip(tables, own, strict=True):
            law = floor + (a * (runs["params"] / 3e4) ** -alpha + b * (runs["tokens"] / 3e5) ** -beta) ** k
            yield np.sqrt(run_weights(runs, 0.5)) * np.log(law / runs["loss"])

    found = least_squares(lambda logs: np.concatenate([*residuals(logs)]), np.full(3 + 3 * len(cases), -0.5))
    (alpha, beta, k), *own = np.exp(found.x).reshape(-1, 3)
    reducible = gmean([case.rows["loss"].min() / floor - 1 for case, (floor, _, _) in zip(cases, own, strict=True)])
    return replace(TINY_PRIOR, centre=(reducible, k * alpha * beta / (alpha + beta), alpha / beta, k))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", metavar="NAME=PATH")
    parser.add_argument("--out", type=Path, default=Path("runs/tiny_prior"))
    options = parser.parse_args()
    corpora = {"python": None} | dict(corpus.split("=", 1) for corpus in options.corpora)
    cases = [trained(name, data, options.out) for name, data in corpora.items()]
    print("The prior's centre:", np.round(prior_of(cases).centre, 3))

    def scores(case, prior):
        return case.score(case.ensemble(replace(SHIPPED.members[-1], prior=prior)))

    for title, choose in {
        "Each corpus left out": lambda case: prior_of([other for other in cases if other is not case]),
        "With the prior of published studies": lambda case: Prior(),
    }.items():
        table = pd.DataFrame({case.study: scores(case, choose(case)) for case in cases}).T
        show(title, pd.concat([table, table.mean().to_frame("mean").T]))


if __name__ == "__main__":
    main()
