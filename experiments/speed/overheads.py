"""What is spent outside training: starting, planning, looking in the store, feeding, saving, and memory."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

from cs_scaling.sweep.hardware import cores
from experiments.speed.contest import SHAPES, as_a_worker, command, spread, write_grid

TINY = {
    "model": {"hidden_size": 16, "num_hidden_layers": 1, "head_dim": 8},
    "optimizer": {"eps_root": 0, "lr_scheduler": {"kind": "warmup_stable_decay", "warmup_steps": 1}},
    "seq_len": 16,
    "batch_size": 4,
    "steps": 5,
    "eval_tokens": 64,
}


def starting(rounds):
    def importing():
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "from cs_scaling import AdamWConfig, TrainingConfig"], check=True)
        return time.perf_counter() - began

    print(f"--help: {spread([command('--help')[0] for _ in range(rounds)], ' s')}")
    print(f"importing the configs: {spread([importing() for _ in range(rounds)], ' s')}")


def planning(scratch, rounds):
    for seeds in (1, 10, 20):
        axes = {
            "model.hidden_size": [32 * n for n in range(1, 11)],
            "optimizer.lr_scheduler.peak_value": [1e-3 * n for n in range(1, 11)],
            "steps": [500 * n for n in range(1, 11)],
            "seed": list(range(seeds)),
        }
        grid = write_grid(scratch / "many.yaml", base=SHAPES["S"].ours(0, 50), grid=axes)
        seconds = [command("sweep", grid, "--out", scratch / "none", "--dry-run")[0] for _ in range(rounds)]
        print(f"--dry-run of {1000 * seeds:,} runs: {spread(seconds, ' s')}", flush=True)


def many_runs(scratch, runs):
    execution = {"share": False, "keep": {"weights": "none"}}
    grid = write_grid(scratch / f"runs{runs}.yaml", base=TINY, grid={"seed": list(range(runs))}, execution=execution)
    return "sweep", grid, "--out", scratch / f"store{runs}"


def growth(scratch, rounds):
    """Tiny runs, so that all but training shows. Each sweep begins with an empty store, and is then run again."""
    for runs in (100, 1000):
        arguments = [sys.executable, "-m", "cs_scaling", *map(str, many_runs(scratch, runs))]
        began, launcher, own, worker = time.perf_counter(), psutil.Popen(arguments, stdout=subprocess.DEVNULL), 0, 0
        while launcher.poll() is None:
            with suppress(psutil.NoSuchProcess):
                own = max(own, launcher.memory_info().rss)
                worker = max([worker, *(each.memory_info().rss for each in launcher.children())])
            time.sleep(0.2)
        if launcher.returncode:
            sys.exit(f"The sweep of {runs} runs failed.")
        each = (time.perf_counter() - began) / runs
        again = spread([command(*many_runs(scratch, runs))[0] for _ in range(rounds)], " s")
        memory = f"at most {own / 1e6:.0f} MB in the launcher and {worker / 1e6:.0f} MB in a worker"
        print(f"{runs:,} runs: {each:.3f} s each, {memory}; a rerun takes {again}", flush=True)


def on_cpu(scratch, rounds):
    starting(rounds)
    planning(scratch, rounds)
    growth(scratch, rounds)
    as_a_worker("outside_steps", scratch, cores())
