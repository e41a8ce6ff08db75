"""Tuned AdamW, Muon and ANVIL at three sizes: sweeps/optimizers.yaml, then each best setting on three new seeds.

python -m experiments.compare_optimizers [OUT]
"""

import sys
from pathlib import Path

import pandas as pd

from cs_scaling import run_sweep

GRID = Path(__file__).parent.parent / "sweeps" / "optimizers.yaml"
WIDTH, RATE = "model.hidden_size", "optimizer.lr_scheduler.peak_value"
SECOND = {"adamw": "optimizer.beta2", "muon": "optimizer.adam_peak_value", "anvil": "optimizer.adam_peak_value"}


def main(out="runs"):
    runs = run_sweep(GRID, out, share=False)
    rows, variants = [], []
    for (name, width), tried in runs.groupby(["variant", f"config.{WIDTH}"]):
        best = tried.loc[tried["loss"].idxmin()]
        second = best[f"config.{SECOND[name]}"]
        bracketed = tried["lr"].min() < best["lr"] < tried["lr"].max()
        rows.append({"optimizer": name, "width": width, "rate": best["lr"], "bracketed": bracketed, "second": second})
        optimizer = {"kind": name} | ({"eps_root": 0} if name == "adamw" else {})
        chosen = {WIDTH: width, RATE: best["lr"], SECOND[name]: second}
        variants.append({"name": name, "optimizer": optimizer, "grid": chosen | {"seed": [1, 2, 3]}})

    # New seeds, since the best of many on one seed is flattered by its luck.
    again = run_sweep(GRID, out, set={"name": "optimizers_tuned", "variants": variants}, share=False)
    scores = again.groupby(["variant", f"config.{WIDTH}"]).agg(
        params=("params", "first"), loss=("loss", "mean"), deviation=("loss", "std")
    )
    print(
        pd.DataFrame(rows).join(scores, on=["optimizer", "width"]).to_string(index=False, float_format="{:.4g}".format)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
