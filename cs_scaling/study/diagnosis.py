"""`doctor`: whether this machine and a store are fit to train, and how fast."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from cs_scaling.config.data import DataConfig
from cs_scaling.config.devices import Hardware
from cs_scaling.config.execution import ExecutionConfig
from cs_scaling.config.training import TrainingConfig
from cs_scaling.data import open_corpus
from cs_scaling.data.speed import loader_speed
from cs_scaling.errors import InputError, last_error
from cs_scaling.io.files import GivenPath
from cs_scaling.io.units import format_count
from cs_scaling.store import DEFAULT_ROOT, Store
from cs_scaling.store.checks import Check, check_store
from cs_scaling.study.findings import CURES, Finding, random_tokens
from cs_scaling.study.study import Study
from cs_scaling.sweep.grid import Grid, GridSource, load_grid
from cs_scaling.sweep.hardware import find_hardware, holds_accelerator, memory_environment, unused_accelerator

CHECK_SECONDS = 300.0
"""A check of the devices that takes longer is taken to hang."""


@dataclass(frozen=True)
class Diagnosis:
    checks: tuple[Check, ...]
    tokens_per_second: float | None
    """Of the speed check's model, on all of this host's accelerators or on the CPU."""
    mfu: float | None
    """None on a device whose peak is not known."""

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


def doctor(
    grid: GridSource | None = None, out: GivenPath = DEFAULT_ROOT, *, on_check: Callable[[Check], None] | None = None
) -> Diagnosis:
    """Check this host's devices, attention kernels, sharding, checkpoints and speed, the store and the loader.

    With a grid file, the devices must be of the kind that it names, and the loader reads its data, which is prepared
    as for a sweep. `on_check` hears of each check as it ends. A failed check raises nothing: its `detail` has the cure.
    """
    loaded, checks = None if grid is None else load_grid(grid), []

    def note(check: Check) -> None:
        checks.append(check)
        if on_check:
            on_check(check)

    with tempfile.TemporaryDirectory() as scratch:
        for last in _check_devices(loaded.file.execution if loaded else ExecutionConfig(), Path(scratch)):
            note(last.check)
        for check in check_store(out):
            note(replace(check, name=f"store {check.name}"))
        note(_check_loader(loaded, out, Path(scratch), last.tokens_per_second))
    return Diagnosis(tuple(checks), last.tokens_per_second, last.mfu)


def _check_devices(planned: ExecutionConfig, scratch: Path) -> Iterator[Finding]:
    """At least one finding."""
    here = ExecutionConfig(device=planned.device, platform=planned.platform)
    try:
        hardware = find_hardware(here, dry_run=False)
        troubles = unused_accelerator(here, hardware)
    except InputError as error:
        on_a_node = "The grid trains through Slurm, so run doctor on a compute node, under srun. If this is one: "
        troubles = [f"{on_a_node if planned.executor == 'slurm' else ''}{error}"]
    if troubles:  # the speed of the wrong device would only mislead
        yield Finding(Check("devices", False, " ".join(troubles[0].splitlines())))
    elif holds_accelerator():
        from cs_scaling.study.device_checks import DeviceChecks

        yield from DeviceChecks(hardware, scratch).findings()
    else:
        yield from _in_a_process(hardware, scratch)


def _in_a_process(hardware: Hardware, scratch: Path) -> Iterator[Finding]:
    """So that a crash or a hang is a failed check, and the caller is not left holding the devices."""
    settings = os.environ | memory_environment()
    settings["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    if hardware.platform == "cpu":
        settings |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    elif (named := settings.get("JAX_PLATFORMS")) and "cpu" not in named:
        settings["JAX_PLATFORMS"] += ",cpu"  # on which the expected losses are computed
    told = [TypeAdapter(Hardware).dump_json(hardware).decode(), str(scratch)]
    command, log = [sys.executable, "-P", "-m", "cs_scaling.study.device_checks", *told], scratch / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=errors) as child,
    ):
        lines = (line for line in child.stdout or () if line.startswith(b'{"check"'))
        try:
            for name, cure in CURES.items():
                (deadline := threading.Timer(CHECK_SECONDS, child.kill)).start()
                line, hung = next(lines, None), deadline.finished.is_set()
                deadline.cancel()
                if line is None:
                    crash = f"JAX crashed: {last_error(log.read_text(errors='replace')).rstrip('.')}"
                    cause = f"It did not end in {CHECK_SECONDS:g} seconds" if hung else crash
                    yield Finding(Check(name, False, f"{cause}. {cure}"))
                    return
                yield TypeAdapter(Finding).validate_json(line)
        finally:
            deadline.cancel()
            child.kill()


def _check_loader(grid: Grid | None, out: GivenPath, scratch: Path, needed: float | None) -> Check:
    """`needed` is how many tokens a second the devices took."""
    try:
        if config := grid and _language_run(grid, store := Store(out)):
            corpus, source = open_corpus(config.data, store.data), "the grid's data"
            speed = loader_speed(corpus, config.row_tokens, documents=config.mask_documents)
        else:
            data = TypeAdapter(DataConfig).validate_python(random_tokens(scratch, 256))
            speed = loader_speed(open_corpus(data, scratch / "cache"), seconds=0.5)
            source = "a small file in memory (name a grid file to time its own data)"
    except (InputError, OSError) as error:
        return Check("loader", False, str(error))
    found = f"It gives {format_count(speed.tokens_per_second)} tokens a second from {source}"
    if needed is None or speed.tokens_per_second >= needed:
        return Check("loader", True, f"{found}.")
    cure = "Copy the data to a local disk, or give each process more cores."
    return Check("loader", False, f"{found}, and the devices take {format_count(needed)}. {cure}")


def _language_run(grid: Grid, store: Store) -> TrainingConfig | None:
    study = Study(grid, store, dry_run=True)
    config = study.runner.config_type.model_validate(study.plan.runs[0].config)
    return config if isinstance(config, TrainingConfig) else None
