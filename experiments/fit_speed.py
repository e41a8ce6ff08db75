"""Time `fit` and `forecast` on Chinchilla's 240 runs and on longer tables, beside the `chinchilla` package.

    python -m experiments.fit_speed [--no-rival]

The package is installed in .venv-chinchilla on the first call. It gets the starting grid of its README, our
objective, and every core; we use one. Both are timed after their imports, and both answers are scored here.
"""

import json
import subprocess
import sys
import tempfile
import time
import venv
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from cs_scaling.laws import fit, forecast, load_runs
from experiments.published import studies_folder

RIVAL = """
import functools, json, time
import numpy as np
from chinchilla import Chinchilla
from chinchilla._metrics import log_huber

spans = dict(E=(1, 2), a=(1, 10), b=(1, 10), alpha=(0.1, 0.7), beta=(0.1, 0.7))
grid = {name: np.linspace(*span, 5) for name, span in spans.items()}
fitter = Chinchilla(".", param_grid=grid, loss_fn=functools.partial(log_huber, delta=1e-3), log_level=40)
fitter.visualizer.optim = lambda *_, **__: None  # drawing is not part of the fit
start = time.perf_counter()
fitter.fit()
print(json.dumps({"seconds": time.perf_counter() - start, **{k: float(v) for k, v in fitter.params.items()}}))
"""


def huber(c, runs):
    predicted = c["E"] + c["A"] / runs["params"] ** c["alpha"] + c["B"] / runs["tokens"] ** c["beta"]
    miss = np.abs(np.log(predicted / runs["loss"]))
    return np.where(miss <= 1e-3, miss**2 / 2, 1e-3 * (miss - 5e-4)).sum()


def seconds(call, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return np.median(times)


def rival(runs):
    home = Path(__file__).parent.parent.resolve() / ".venv-chinchilla"
    if not list(home.glob("lib/*/site-packages/chinchilla")):
        venv.create(home, with_pip=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", "-qq", "chinchilla==0.2.0"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        table = runs.rename(columns={"flops": "C", "params": "N", "tokens": "D"})
        table[["C", "N", "D", "loss"]].to_csv(Path(folder) / "df.csv", index=False)
        done = subprocess.run([home / "bin/python", "-c", RIVAL], cwd=folder, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def enlarged(runs, times):
    """Synthetic: copies of the runs, each moved a little so that no two are alike."""
    copies = pd.concat([runs[["params", "tokens", "loss"]]] * times, ignore_index=True)
    return copies * np.exp(np.random.default_rng(0).normal(0, [0.01, 0.01, 0.001], copies.shape))


def loss_curves(rows):
    """Synthetic: 20 runs' checkpoints, with noise on each checkpoint and on each run."""
    random, run = np.random.default_rng(0), np.arange(rows) % 20
    params, tokens = 2e7 * 1.25**run, 4e10 * (np.arange(rows) // 20 + 1) / (rows / 20)
    luck = np.exp(random.normal(0, 0.003, rows) + random.normal(0, 0.003, 20)[run])
    loss = (1.7 + 420 / params**0.33 + 1100 / tokens**0.31) * luck
    return pd.DataFrame({"run": [f"run {number}" for number in run], "params": params, "tokens": tokens, "loss": loss})


if __name__ == "__main__":
    runs = load_runs(studies_folder() / "chinchilla_epoch.csv", where="outlier == 0")
    calls = {"point fit": lambda table: fit(table, resamples=0), "fit with intervals": fit, "forecast": forecast}
    tables = {"240 runs": runs, "2,400 runs": enlarged(runs, 10)}
    tables |= {f"{rows:,} checkpoints": loss_curves(rows) for rows in (1000, 100_000)}
    times = {
        size: {name: seconds(partial(call, table)) for name, call in calls.items()} for size, table in tables.items()
    }
    print(pd.DataFrame(times).round(2).to_string(), flush=True)
    print(f"our objective         {huber(fit(runs, resamples=0).coefficients, runs):.9e}", flush=True)
    if "--no-rival" not in sys.argv:
        theirs = rival(runs)
        print(f"chinchilla 0.2.0      {huber(theirs, runs):.9e} in {theirs['seconds']:.1f} s")
        print(f"our point fit is {theirs['seconds'] / times['240 runs']['point fit']:,.0f} times faster")
