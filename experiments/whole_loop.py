"""The whole loop with real training and nothing set by hand: plan, sweep, and the big run that the sweep writes.

    python -m experiments.whole_loop [--budget 1e13] [--out FOLDER] [NAME=PATH ...]

The embedded corpus always runs; each NAME=PATH adds a corpus. The forecasts are printed, and kept in each sweep's
big.yaml, before any big run starts. Each big run is then trained with two seeds, and at half and twice its size.
Running it again resumes.
"""

import argparse
from pathlib import Path

import pandas as pd

from cs_scaling import MUON_WSD, audit, plan, run_sweep
from cs_scaling.sweep.grid import load_grid


def study(name, data, budget, out):
    """Plan and sweep. Gives the big run's file, and what is known before it is trained."""
    planned = plan(budget, out / f"{name}.yaml", data=data, out=out)
    ladder = run_sweep(planned.grid, out, progress=False)
    big = out / name / "big.yaml"
    expected = load_grid(big).file.forecast
    return big, {
        "share": planned.flops_study / planned.budget,
        "reach": planned.budget / ladder["flops"].max(),
        "findings": " ".join(finding.check for finding in audit(ladder).findings),
        "params": expected.params,
        "forecast": expected.loss,
        "range": expected.high / expected.loss - 1,
    }


def at_budget(base, params, flops):
    """The recipe's run of about this size and compute, with the settings that `plan` gave a ladder or a big run."""
    kept = {name: base[name] for name in ("data", "seq_len", "eval_tokens") if name in base}
    kept["optimizer"] = {"orthogonalization": base["optimizer"]["orthogonalization"]}
    model = MUON_WSD.config(params, 1e6, **kept).model
    run = MUON_WSD.config(params, flops / model.flops_per_token(256, kept["seq_len"]), **kept)
    return run.model_dump(mode="json", exclude_none=True)


def with_neighbours(big, flops):
    """The written run with two seeds, and the recipe's runs of half and twice its size at the same compute."""
    grid = load_grid(big).file
    variants = [{"name": "written", **grid.base, "grid": {"seed": [0, 1]}}]
    for name, factor in (("half", 0.5), ("twice", 2)):
        variants.append({"name": name, **at_budget(grid.base, factor * grid.forecast.params, flops)})
    del variants[0]["seed"]
    return {"name": f"{grid.name}-sizes", "variants": variants}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", metavar="NAME=PATH")
    parser.add_argument("--budget", type=float, default=1e13)
    parser.add_argument("--out", type=Path, default=Path("runs/whole_loop"))
    options = parser.parse_args()
    corpora = {"python": None} | dict(corpus.split("=", 1) for corpus in options.corpora)

    studies = {name: study(name, data, options.budget, options.out) for name, data in corpora.items()}
    table = pd.DataFrame({name: known for name, (_, known) in studies.items()}).T
    print(table.to_string(), flush=True)
    for name, (big, known) in studies.items():
        runs = run_sweep(with_neighbours(big, options.budget), options.out, progress=False)
        runs["miss"] = (runs["loss"] / known["forecast"] - 1).map("{:+.2%}".format)
        print(name, runs[["variant", "seed", "params", "tokens", "epochs", "batch_tokens", "loss", "miss"]], sep="\n")
        print(flush=True)


if __name__ == "__main__":
    main()
