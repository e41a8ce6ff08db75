"""Our trainer, answering requests as the rival does. The time is by wall clock, so input and logging count."""

import json
import sys
import tempfile
import time
from pathlib import Path

from cs_scaling import ExecutionConfig
from cs_scaling.runner import Job, Monitor, RunContext
from cs_scaling.sweep.hardware import find_hardware
from cs_scaling.tasks.language.runner import LanguageRunner


class Stopwatch(Monitor):
    def __init__(self):
        self.laps = []

    def advanced(self, job, progress):
        self.laps.append((job, time.perf_counter(), progress))


def train(request, runner):
    """The first call compiles, so it is not timed, and a run that takes no second call is lengthened."""
    watch, config = Stopwatch(), request["config"]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(seed)) for seed in range(request.get("pack", 1))]
        outcome, *_ = runner.run([Job(config | {"seed": int(f.name)}, f, f) for f in folders], watch)
    if outcome.status != "done":
        raise RuntimeError(outcome.reason)
    laps = [lap for lap in watch.laps if lap[0].folder == folders[0]]
    if len(laps) == 1:
        return train(request | {"config": config | {"steps": 2 * config["steps"]}}, runner)
    (_, began, first), (_, ended, last) = laps[0], laps[-1]
    return {
        "steps_per_second": len(folders) * (last.step - first.step) / (ended - began),
        **outcome.columns,
        **outcome.scores,
    }


if __name__ == "__main__":
    execution = ExecutionConfig(**json.loads(sys.argv[1]))
    hardware = find_hardware(execution, dry_run=False)
    language = LanguageRunner(RunContext(execution, hardware, Path(sys.argv[2]), cores=hardware.count))
    for line in sys.stdin:
        print(json.dumps(train(json.loads(line), language)), flush=True)
