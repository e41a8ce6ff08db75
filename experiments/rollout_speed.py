"""How fast the rollout simulator is: a million responses, batch = lanes, staleness 2.

python experiments/rollout_speed.py

Exits with 1 unless 4,096 lanes take under 10 s, and at most twice as long a response as 64 lanes.
"""

import sys
import time

from cs_scaling.rollout import RolloutConfig, simulate

RESPONSES, LANES, REPEATS = 1_000_000, (64, 4096), 3


def measure(n_lanes, drop_stale):
    """Seconds on the clock, CPU seconds, and responses started."""
    steps = -(-RESPONSES // n_lanes)
    config = RolloutConfig(n_lanes=n_lanes, batch_size=n_lanes, max_staleness=2, n_steps=steps, drop_stale=drop_stale)
    began, cpu_began = time.perf_counter(), time.process_time()
    started = simulate(config).n_started
    return time.perf_counter() - began, time.process_time() - cpu_began, started


def main():
    met = True
    print(f"best of {REPEATS}\ndrop_stale  lanes    started  seconds  CPU seconds  CPU µs a response")
    for drop_stale in (False, True):
        costs = []
        for n_lanes in LANES:
            seconds, cpu, started = map(min, zip(*(measure(n_lanes, drop_stale) for _ in range(REPEATS)), strict=True))
            costs.append(1e6 * cpu / started)
            print(f"{drop_stale!s:10}  {n_lanes:5}  {started:9,}  {seconds:7.2f}  {cpu:11.2f}  {costs[-1]:17.2f}")
        print(f"  a response costs {costs[-1] / costs[0]:.2f} times as much on {LANES[-1]:,} lanes")
        met &= seconds < 10 and costs[-1] <= 2 * costs[0]
    print("The targets are met." if met else "A target is missed.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
