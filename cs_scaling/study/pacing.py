"""The big run's devices and batch. More devices end it sooner but need a larger batch, which wastes tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cs_scaling.config.design import Target
from cs_scaling.config.devices import Hardware
from cs_scaling.config.execution import ExecutionConfig
from cs_scaling.io.units import format_duration
from cs_scaling.study.recipe import critical_batch
from cs_scaling.train.layout import HEADROOM
from cs_scaling.train.memory import STATE_BYTES

BUSY_TOKENS = 8192
"""The least share of a batch that keeps an accelerator busy."""
DAY = 86400


@dataclass(frozen=True)
class Pace:
    devices: int
    batch_size: int
    """In sequences; it divides among the devices."""
    worth: float
    """What a token is worth at this batch, against the best batch."""
    seconds: float
    """At the speed that the hardware is guessed to sustain."""


def devices_to_finish(flops: float, days: float, hardware: Hardware) -> int:
    return _power_above(flops / (hardware.expected_flops * days * DAY))


def choose_pace(
    target: Target,
    execution: ExecutionConfig,
    hardware: Hardware,
    params_total: float,
    tokens: float,
    best_batch: float,
    seq_len: int,
) -> Pace:
    """All the devices there are or, with a deadline, the fewest that meet it; but no batch past the critical one."""
    rows, critical = max(1, round(best_batch / seq_len)), critical_batch(tokens)
    if hardware.platform == "cpu":
        return Pace(hardware.count, rows, 1.0, target.budget / (hardware.count * hardware.expected_flops))
    busy_rows = math.ceil(BUSY_TOKENS / seq_len)
    wanted = _power_below(max(critical, best_batch) / (busy_rows * seq_len))
    if target.days:
        wanted = min(wanted, devices_to_finish(target.budget, target.days, hardware))
    to_fit = _power_above(STATE_BYTES * params_total / (HEADROOM / 2 * hardware.memory_bytes))
    devices = execution.run_devices or min(max(wanted, to_fit), _power_below(hardware.count))
    batch_size = devices * max(busy_rows, round(rows / devices))
    worth = min(1.0, (1 + rows * seq_len / critical) / (1 + batch_size * seq_len / critical))  # McCandlish et al. 2018
    return Pace(devices, batch_size, worth, target.budget / (devices * hardware.expected_flops))


def lateness(target: Target | None, hardware: Hardware, pace: Pace | None) -> Iterator[str]:
    if pace and target and target.days and pace.seconds > target.days * DAY:
        is_short = 2 * pace.devices > hardware.count
        limit = "twice as many are not there" if is_short else "more would pass the critical batch"
        yield (
            f"The big run takes about {format_duration(pace.seconds)} on {hardware.counted(pace.devices)}, and "
            f"misses the deadline of {format_duration(target.days * DAY)}: {limit}."
        )


def _power_above(count: float) -> int:
    return int(2 ** max(0, math.ceil(math.log2(count))))


def _power_below(count: float) -> int:
    return int(2 ** max(0, math.floor(math.log2(count))))
