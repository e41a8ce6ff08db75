"""Kills a sweep's workers and launcher at random moments, and compares the outcome with an undisturbed sweep's.

    python -m experiments.faults [--kills 50] [--seed 0] [--bucket]

Whenever the sweep finishes with kills to spare, it is compared and begun again in an empty folder. Last, a sweep is
stopped with Ctrl-C. The exit status is 1 if any bit of a loss or a weight's checksum differs, or a process is left.

With --bucket the disturbed sweeps are kept on the S3 server that `make test-bucket` installs, and that is killed too,
and stays away for a minute, in the middle of the first.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

import psutil

from cs_scaling.io.files import location
from cs_scaling.store import Store
from tests.bucket.server import BUCKET, Server, keep_off_the_cloud

CORPUS = Path(__file__).resolve().parent.parent / "tests" / "corpus"
GRID = {
    "name": "faults",
    "base": {
        "model": {"hidden_size": 16, "num_hidden_layers": 1, "head_dim": 8},
        "data": {"kind": "text", "path": str(CORPUS / "train.txt"), "validation": str(CORPUS / "validation.txt")},
        "optimizer": {
            "eps_root": 0,
            "lr_scheduler": {"kind": "warmup_stable_decay", "peak_value": 0.01, "warmup_steps": 20, "decay_frac": 0.25},
        },
        "seq_len": 16,
        "batch_size": 8,
        "eval_tokens": 512,
    },
    "grid": {"steps": [1000, 2000, 4000], "seed": [0, 1, 2]},
    "execution": {"platform": "cpu", "workers": 2, "checkpoint_seconds": 0.5, "steps_per_call": 50},
}
RUNS = 9
VICTIMS = {"one worker": 7, "launcher": 1, "launcher and workers": 2}
EARLY_SHARE = 0.2
"""Of kills that do not wait for training. Starting takes so long that, left to chance, most would fall there."""
OUTAGE_SECONDS = 60


def start(out):
    command = [sys.executable, "-m", "cs_scaling.sweep", "grid.yaml", "--out", str(out)]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def workers(launcher):
    with suppress(psutil.NoSuchProcess):
        return launcher.children()
    return []


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return alive


def attempt_of(out, process):
    for holder in out.glob("*/*/attempts/*/holder.json"):
        with suppress(OSError, ValueError):
            if json.loads(holder.read_text())["pid"] == process.pid:
                return holder.parent
    return None


def activity(out, process):
    attempt = attempt_of(out, process)
    if attempt is None:
        return "starting or choosing"
    if any(attempt.glob("saving-*")):
        return "writing a checkpoint"
    if any(attempt.glob("outputs/*")):
        return "writing a fork or result"
    return "training" if (attempt / "progress.json").exists() else "restoring or compiling"


def choose_worker(out, launcher, early, chance):
    """A worker at a random moment of its start or of its training; None if the sweep ends first."""
    while launcher.poll() is None:
        if ready := [each for each in workers(launcher) if early or activity(out, each) == "training"]:
            time.sleep(chance.uniform(0, 3 if early else 1.5))
            if alive := running(ready):
                return chance.choice(alive)
        time.sleep(0.1)
    return None


def outage(out, launcher, server, chance, tally):
    if server and not tally["outages"] and choose_worker(out, launcher, False, chance):
        with server.away():
            time.sleep(OUTAGE_SECONDS)
        tally["outages"] += 1


def disturbed_sweep(out, kills_left, chance, tally, server):
    """Kill until the sweep is through or the kills are spent. Gives the kills made."""
    launcher, kills, orphans = start(out), 0, []
    while True:
        outage(out, launcher, kills and server, chance, tally)
        worker = kills < kills_left and choose_worker(out, launcher, chance.random() < EARLY_SHARE, chance)
        if not worker:
            if launcher.wait() == 0:
                break
            tally["calls that ended with a failed run"] += 1  # as when one job is killed three times running
            tally.update(f"failed: {json.loads(path.read_text())['reason']}" for path in out.glob("*/*/failure.json"))
            if tally["calls that ended with a failed run"] > 10:
                sys.exit("The sweep keeps failing.")
            launcher = start(out)
            continue
        (victim,), others = chance.choices(list(VICTIMS), list(VICTIMS.values())), workers(launcher)
        tally[f"while {activity(out, worker)}"] += 1
        tally[f"of {victim}"] += 1
        kills += 1
        for process in {"one worker": [worker], "launcher": [launcher]}.get(victim, [launcher, *others]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if victim != "one worker":
            launcher.wait()
            launcher, orphans = start(out), orphans + others
    tally["processes left"] += len(running(orphans))
    return kills


def outcomes(out):
    """Each run's validation loss, and the checksums of its weights and of every step's loss."""
    store = Store(out)
    results = {run_id: store.run(run_id).result() for run_id in store.run_ids()}
    return {
        run_id: (result.outcome.scores["loss"], (store.fetch(result.folder) / "weights/checkpoint.json").read_text())
        for run_id, result in results.items()
        if result
    }


def left_over(store):
    runs = [*map(store.run, store.run_ids()), *map(store.trunk, store.trunk_ids())]
    return sum(len(run.leftover_keys(with_checkpoints=True)) for run in runs)


def interrupt(out, chance, tally):
    launcher = start(out)
    choose_worker(out, launcher, False, chance)
    family, began = workers(launcher), time.monotonic()
    launcher.send_signal(signal.SIGINT)
    status = launcher.wait()
    print(f"Ctrl-C: exit status {status} after {time.monotonic() - began:.1f} s")
    tally["processes left"] += len(running(family))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true")
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in the background, children would ignore Ctrl-C
    chance, tally, kills = random.Random(arguments.seed), Counter(), 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder), ExitStack() as stack:
        Path("grid.yaml").write_text(json.dumps(GRID))
        calm, root, server = Path(folder) / "calm", Path(folder), None
        if arguments.bucket:
            stack.enter_context(keep_off_the_cloud())
            server, root = stack.enter_context(Server(Path(folder))), location(f"s3://{BUCKET}")
            os.environ.update(server.environment, CS_SCALING_CACHE=f"{folder}/cache")
        if start(calm).wait() or len(expected := outcomes(calm)) != RUNS:
            sys.exit("The undisturbed sweep failed.")
        while kills < arguments.kills:
            out = root / f"after-{kills}-{tally['runs compared']}"
            kills += disturbed_sweep(out, arguments.kills - kills, chance, tally, server)
            found = outcomes(out)
            tally["runs compared"] += RUNS
            tally["runs that differ"] += sum(found.get(run) != outcome for run, outcome in expected.items())
            tally["checkpoints left over"] += left_over(Store(out))
            print(f"{kills} kills, {tally['runs that differ']} of {tally['runs compared']} runs differ", flush=True)
        interrupt(root / "interrupted", chance, tally)
    for name, count in sorted(tally.items()):
        print(f"{count:4}  {name}")
    sys.exit(bool(tally["runs that differ"] or tally["processes left"]))


if __name__ == "__main__":
    main()
