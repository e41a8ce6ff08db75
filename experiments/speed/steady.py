"""Steady tokens per second, us beside PyTorch in alternating turns. The tokens are synthetic."""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cs_scaling.sweep.hardware import cores
from cs_scaling.units import format_count
from experiments.speed.contest import GPU_SHAPES, SHAPES, Contender, spread, start_rival

TURN_SECONDS = 2.5


def start_ours(scratch, its_cores, **execution):
    command = [sys.executable, "-m", "experiments.speed.ours", json.dumps(execution), scratch]
    return Contender(command, its_cores, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


def requests(shape, scratch, device):
    """For a number of steps, our request and the rival's."""
    tokens = np.random.default_rng(0).integers(0, shape.vocab_size, (2000, shape.batch_size, shape.seq_len + 1))
    flat, batches = scratch / f"{shape.width}.bin", scratch / f"{shape.width}.npy"
    tokens.astype(np.uint16).tofile(flat)
    np.save(batches, tokens[:200].astype(np.int32))
    data = {"kind": "tokens", "path": str(flat), "vocab_size": shape.vocab_size}
    config = shape.ours(1e-3, 1) | {"data": data, "eval_tokens": shape.seq_len}
    theirs = shape.rivals(1e-3, 1) | {"batches": str(batches), "device": device}
    return lambda steps: {"config": config | {"steps": steps}}, lambda steps: theirs | {"steps": steps}


def take_turns(teams, rounds, first_steps):
    """Each team's steps per second in each round. A team's processes run at once, and their speeds add up."""

    def turn(processes, request):
        with ThreadPoolExecutor() as pool:
            return [answer["steps_per_second"] for answer in pool.map(lambda p: p.ask(request), processes)]

    paces = {name: min(turn(processes, request(first_steps))) for name, (processes, request) in teams.items()}
    speeds = {name: [] for name in teams}
    for _ in range(rounds):
        for name, (processes, request) in teams.items():
            speeds[name].append(sum(turn(processes, request(max(first_steps, round(TURN_SECONDS * paces[name]))))))
    return speeds


def show(label, shape, speeds):
    middle = {name: statistics.median(each) * shape.batch_size * shape.seq_len for name, each in speeds.items()}
    best = max(("eager", "compiled"), key=middle.get)
    ratios = [ours / theirs for ours, theirs in zip(speeds["ours"], speeds[best], strict=True)]
    listed = ", ".join(f"{name} {format_count(speed)}" for name, speed in middle.items())
    print(f"{label}: {spread(ratios)} PyTorch {best}; tokens/s: {listed}", flush=True)


def contest(shape, scratch, python, seats, device, rounds, first_steps):
    our_request, their_request = requests(shape, scratch, device)
    teams = {
        "ours": ([start_ours(scratch, seat) for seat in seats], our_request),
        "eager": ([start_rival(python, seat) for seat in seats], lambda n: their_request(n) | {"compile": False}),
        "compiled": ([start_rival(python, seat) for seat in seats], lambda n: their_request(n) | {"compile": True}),
    }
    try:
        return take_turns(teams, rounds, first_steps)
    finally:
        for processes, _ in teams.values():
            for process in processes:
                process.close()


def on_cpu(scratch, python, rounds, names=SHAPES):
    arrangements = {"one run on all cores": [cores()], "a run on each core": [[core] for core in cores()]}
    for name in names:
        for arrangement, seats in arrangements.items():
            first_steps = {"S": 300, "M": 100, "L": 10, "XL": 4}[name]
            speeds = contest(SHAPES[name], scratch, python, seats, "cpu", rounds, first_steps)
            show(f"{name}, {arrangement}", SHAPES[name], speeds)


def on_gpu(scratch, python, rounds):
    large, small = GPU_SHAPES["124M"], GPU_SHAPES["5M"]
    show("124M", large, contest(large, scratch, python, [cores()], "cuda", rounds, 30))
    ours, request = start_ours(scratch, cores()), requests(large, scratch, "cuda")[0]
    shares = [ours.ask(request(60)).get("mfu") for _ in range(rounds)]
    print(f"124M, utilisation: {spread([100 * share for share in shares], '%', 1) if all(shares) else 'unknown peak'}")
    ours.close()

    request = requests(small, scratch, "cuda")[0]
    alone, packed = start_ours(scratch, cores(), pack=1), start_ours(scratch, cores(), pack=16)
    teams = {"alone": ([alone], request), "packed": ([packed], lambda steps: request(steps) | {"pack": 16})}
    speeds = take_turns(teams, rounds, 600)
    print(f"5M, 16 runs packed against one: {spread(np.divide(speeds['packed'], speeds['alone']))}")
    alone.close()
    packed.close()
