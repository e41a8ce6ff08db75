"""Where the best learning rate lies at widths 32 to 256, under `standard` and under `completep`.

python -m experiments.rate_transfer [OUT]
"""

import sys

import numpy as np

from cs_scaling import run_sweep

GRID = {
    "name": "rate_transfer",
    "base": {
        "model": {"num_hidden_layers": 2, "head_dim": 16, "base_hidden_size": 32, "base_num_hidden_layers": 2},
        "optimizer": {"eps_root": 0, "lr_scheduler": {"kind": "warmup_stable_decay", "warmup_steps": 40}},
        "seq_len": 64,
        "batch_size": 8,
        "steps": 300,
        "eval_tokens": 16_384,
    },
    "grid": {
        "model.parameterization": ["standard", "completep"],
        "model.hidden_size": [32, 64, 128, 256],
        "optimizer.lr_scheduler.peak_value": [2.0**power for power in range(-11, -4)],
    },
    "execution": {"share": False, "keep": {"weights": "none"}},
}


def best_rate(losses):
    """The vertex of the parabola in ln(rate) through the best three; none where the best is at an edge."""
    best = int(np.nanargmin(losses))
    if best in (0, len(losses) - 1):
        return np.nan
    a, b, _ = np.polyfit(np.log(losses.index[best - 1 : best + 2]), losses.iloc[best - 1 : best + 2], 2)
    return np.exp(-b / (2 * a))


def main(out="runs"):
    runs = run_sweep(GRID, out)
    table = runs.pivot(index=["config.model.parameterization", "config.model.hidden_size"], columns="lr", values="loss")
    shown = table.rename(columns="{:.2g}".format).assign(best=table.apply(best_rate, axis=1))
    print(shown.to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main(*sys.argv[1:])
