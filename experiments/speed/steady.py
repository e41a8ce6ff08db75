"""Steady tokens per second, us beside PyTorch in alternating turns. The tokens are synthetic."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from cs_scaling.config.key_paths import assign
from cs_scaling.io.units import format_count
from cs_scaling.sweep.executors.slots import cpu_environment
from cs_scaling.sweep.hardware import cores
from experiments.speed.contest import GPU_SHAPES, MODES, SHAPES, Contender, spread, start_rival

TURN_SECONDS = 2.5
WAYS = ("newton_schulz", "zolotarev")
FIRST_STEPS = {"S": 300, "M": 100, "L": 10, "XL": 4}
"""Of the untimed turn, which compiles."""


def start_ours(scratch, its_cores, **execution):
    command = [sys.executable, "-m", "experiments.speed.ours", json.dumps(execution), scratch]
    environment = cpu_environment(len(its_cores), len(its_cores))
    return Contender(command, its_cores, environment | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


def requests(shape, scratch, device):
    """For a number of steps, our request and the rival's."""
    tokens = np.random.default_rng(0).integers(0, shape.vocab_size, (2000, shape.batch_size, shape.seq_len + 1))
    flat, batches = scratch / f"{shape.width}.bin", scratch / f"{shape.width}.npy"
    tokens.astype(np.uint16).tofile(flat)
    np.save(batches, tokens[:200].astype(np.int32))
    data = {"kind": "tokens", "path": str(flat), "vocab_size": shape.vocab_size}
    config = shape.ours(1e-3, 1) | {"data": data, "eval_tokens": shape.seq_len}
    theirs = shape.rivals(1e-3, 1) | {"batches": str(batches), "device": device}

    def our_request(steps):
        return {"config": config | {"steps": steps}}

    def their_request(steps, mode):
        return theirs | {"steps": steps, "mode": mode}

    return our_request, their_request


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


def contest(shape, scratch, python, arrangements, device, rounds, first_steps):
    """Tokens per second in each round, by contender and arrangement. An arrangement gives each process its cores."""
    our_request, their_request = requests(shape, scratch, device)
    teams = {}
    for name, slots in arrangements.items():
        teams["ours", name] = [start_ours(scratch, slot) for slot in slots], our_request
        for mode in MODES:
            teams[mode, name] = [start_rival(python, slot) for slot in slots], partial(their_request, mode=mode)
    try:
        speeds = take_turns(teams, rounds, first_steps)
    finally:
        for processes, _ in teams.values():
            for process in processes:
                process.close()
    return {team: np.array(each) * shape.batch_size * shape.seq_len for team, each in speeds.items()}


def show(label, speeds, ours, theirs):
    """Our speed in one arrangement, over the rival's best mode in another."""
    middle = {"ours": np.median(speeds["ours", ours])} | {mode: np.median(speeds[mode, theirs]) for mode in MODES}
    best = max(MODES, key=middle.get)
    listed = ", ".join(f"{name} {format_count(speed)}" for name, speed in middle.items())
    ratios = speeds["ours", ours] / speeds[best, theirs]
    print(f"{label}: {spread(ratios)} PyTorch {best}; tokens/s: {listed}", flush=True)


def on_cpu(scratch, python, rounds, names=SHAPES):
    arrangements = {"one": [cores()], "each": [[core] for core in cores()]}
    for name in names:
        speeds = contest(SHAPES[name], scratch, python, arrangements, "cpu", rounds, FIRST_STEPS[name])
        show(f"{name}, one run on all cores", speeds, "one", "one")
        show(f"{name}, a run on each core", speeds, "each", "each")
        show(f"{name}, our one run against its run on each core", speeds, "one", "each")


def with_changes(request, changes):
    return lambda steps: {"config": assign(request(steps)["config"], (), changes)}


def cost_of(changes, scratch, name, rounds):
    """In each round, the time of our step with these changes to its config, over that without. On one core."""
    plain = requests(SHAPES[name], scratch, "cpu")[0]
    with closing(start_ours(scratch, cores()[:1])) as ours:
        teams = {"plain": ([ours], plain), "changed": ([ours], with_changes(plain, changes))}
        speeds = take_turns(teams, rounds, FIRST_STEPS[name])
    return np.divide(speeds["plain"], speeds["changed"])


def muon(scratch, python, rounds, names):
    """With a run on each core: Muon beside our AdamW and PyTorch's compiled Muon, and AdamW beside PyTorch's."""
    for name in names:
        ours, theirs = requests(SHAPES[name], scratch, "cpu")
        theirs = partial(theirs, mode="compiled")
        with ExitStack() as stack:

            def on_each_core(start):
                return [stack.enter_context(closing(start([core]))) for core in cores()]

            own = on_each_core(partial(start_ours, scratch))
            teams = {"AdamW": (own, ours)}
            for way in WAYS:
                teams[way] = own, with_changes(ours, {"optimizer": {"kind": "muon", "orthogonalization": way}})
            for kind in ("adamw", "as shipped", "float32"):
                changes = {} if kind == "adamw" else {"muon": kind}
                request = partial(
                    lambda steps, theirs, changes: theirs(steps) | changes, theirs=theirs, changes=changes
                )
                teams[kind] = on_each_core(partial(start_rival, python)), request
            speeds = {team: np.array(each) for team, each in take_turns(teams, rounds, FIRST_STEPS[name]).items()}
        print(f"{name}, AdamW: {spread(speeds['AdamW'] / speeds['adamw'])} PyTorch's speed")
        for way in WAYS:
            rivals = (f"{spread(speeds[way] / speeds[kind])} its speed {kind}" for kind in ("as shipped", "float32"))
            print(
                f"{name}, Muon by {way}: a step costs {spread(speeds['AdamW'] / speeds[way])} an AdamW step. Beside "
                f"PyTorch's Muon, {' and '.join(rivals)}",
                flush=True,
            )


def experts(scratch, rounds, names):
    for name in names:
        cost = cost_of({"model": {"num_experts": 8, "num_experts_per_tok": 2}}, scratch, name, rounds)
        print(
            f"{name}, a step with 8 experts and top-2: {spread(cost)} a dense step of the same active size", flush=True
        )


def on_gpu(scratch, python, rounds):
    large, small = GPU_SHAPES["124M"], GPU_SHAPES["5M"]
    show("124M", contest(large, scratch, python, {"one": [cores()]}, "cuda", rounds, 30), "one", "one")
    ours, request = start_ours(scratch, cores()), requests(large, scratch, "cuda")[0]
    answers = [ours.ask(request(60)) for _ in range(rounds)]
    shares = spread([100 * answer["mfu"] for answer in answers], "%", 1) if "mfu" in answers[0] else "unknown peak"
    print(f"124M, utilisation on {answers[0]['device']} with {answers[0]['attention']} attention: {shares}")
    ours.close()

    request = requests(small, scratch, "cuda")[0]
    alone, packed = start_ours(scratch, cores(), pack=1), start_ours(scratch, cores(), pack=16)
    teams = {"alone": ([alone], request), "packed": ([packed], lambda steps: request(steps) | {"pack": 16})}
    speeds = take_turns(teams, rounds, 600)
    print(f"5M, 16 runs packed against one: {spread(np.divide(speeds['packed'], speeds['alone']))}")
    alone.close()
    packed.close()
