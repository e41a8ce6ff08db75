"""A real study of mixtures. Does the written mixture beat the uniform one at ten times the compute, as forecast?

python -m experiments.mixture_study OUT BOOKS_FOLDER NAME=TEXT_FOLDER...

The sources are the books, Python's standard library and the other folders. The target is three parts books to one of
Python. The big run's file holds its forecast before anything is trained at that scale.
"""

import sys
from pathlib import Path

from cs_scaling import run_sweep
from cs_scaling.sweep.grid import load_grid

BUDGET = 2.7e12


def main(out, books, *others):
    folders = {"books": books} | dict(other.split("=") for other in others)
    sources = [{"name": name, "kind": "text", "path": str(Path(folder).absolute())} for name, folder in folders.items()]
    sources.append({"name": "python", "kind": "python_source"})
    data = {"kind": "mixture", "sources": sources, "validation_weights": {"books": 3, "python": 1}}
    ladder = {"params": ["20k", "35k", "50k", "70k"], "tokens": ["150k", "300k", "600k"]}
    study = {
        "name": "mixtures",
        "target": {"budget": BUDGET},
        "recipe": "muon_wsd",
        "base": {"data": data, "seq_len": 64},
        "design": {"kind": "mixtures", "mixtures": 20, "ladder": ladder},
    }
    runs = run_sweep(study, out)
    big = load_grid(path := Path(out, "mixtures", "big.yaml")).file
    weights = {source["name"]: source.get("weight", 1) for source in big.base["data"]["sources"]}
    print(f"At {BUDGET / runs['flops'].max():.1f} times the largest run: {weights}\n{big.forecast}", flush=True)
    seeds = {"grid.seed": [0, 1, 2]}
    uniform = {f"data.sources.{number}.weight": 1 for number in range(len(sources))} | {"forecast": None}
    for name, changes in (("best", seeds), ("uniform", seeds | uniform)):
        losses = run_sweep(path, out, set=changes | {"name": name})["loss"]
        print(f"{name}: {losses.round(4).tolist()}, mean {losses.mean():.4f}, deviation {losses.std():.4f}", flush=True)


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 4 else main(*sys.argv[1:]))
