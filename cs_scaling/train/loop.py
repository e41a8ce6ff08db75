"""The training loop: resume, take many steps per call with the next input made ready meanwhile, save, evaluate."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

from cs_scaling.config.devices import peak_flops
from cs_scaling.errors import InputError
from cs_scaling.io.files import write_atomically
from cs_scaling.runner import WEIGHTS, Columns, Job, Monitor, Outcome, Progress
from cs_scaling.train import checkpoints
from cs_scaling.train.compiled import CompiledStep
from cs_scaling.train.distributed import gather
from cs_scaling.train.history import NORMS, History
from cs_scaling.train.prefetch import prefetched
from cs_scaling.train.step import Inputs, State, copy_parameter
from cs_scaling.train.task import CARD, Arrays, Start, Task

CURVE_SECONDS = 2.0
"""How often a run under way reports its whole curve."""


@dataclass
class Run(History):
    """The host's side of one run: the inputs of its steps, and their history."""

    job: Job
    task: Task
    curve_reported: float = -math.inf

    @property
    def stop(self) -> int:
        return self.job.stop or self.spec.steps

    @property
    def eval_intervals(self) -> set[int]:
        return {self.config.eval_interval(self.spec.steps), *self.job.eval_every} - {0}

    def inputs(self, phase: int, steps: np.ndarray, padded_steps: int, rows: np.ndarray) -> Inputs:
        """These steps' inputs, padded with unused steps. `rows` has the rows to read for each micro-batch."""

        def padded(array: np.ndarray) -> np.ndarray:
            spare = padded_steps - len(steps)
            return np.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1)) if spare else array

        def floats(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {name: padded(np.asarray(array, np.float32)) for name, array in values.items()}

        batches = self.task.batches(self.spec.phases[phase], steps, rows.ravel())
        cut = {name: padded(x.reshape(len(steps), *rows.shape, *x.shape[2:])) for name, x in batches.items()}
        return Inputs(cut, floats(self.optimizer_values(steps)), floats(self.task.values(steps)))


def run_jobs(
    compiled: CompiledStep, runs: Sequence[Run], monitor: Monitor, checkpoint_seconds: float | None
) -> list[Outcome | None]:
    """Each run's outcome, or None if it was stopped. Runs that resume at one step, for one stop, train as a pack."""
    if runs[0].job.rescore is not None:
        return [rescore(compiled, run, monitor) for run in runs]
    states = {index: resume(compiled, run, monitor) for index, run in enumerate(runs)}
    packs = defaultdict(list)
    for index, run in enumerate(runs):
        packs[run.step, run.stop].append(index)
    outcomes: dict[int, Outcome | None] = {}
    for pack in packs.values():
        saver = checkpoints.Saver(monitor, checkpoint_seconds)
        ends = train(compiled, [runs[i] for i in pack], [states.pop(i) for i in pack], monitor, saver)
        outcomes.update(zip(pack, ends, strict=True))
    return [outcomes[index] for index in range(len(runs))]


def resume(compiled: CompiledStep, run: Run, monitor: Monitor) -> State:
    """The state in the run's best readable checkpoint, or else its parent's, or a new one."""
    for _, checkpoint in run.job.snapshots:
        try:
            state, losses = checkpoints.load(checkpoint, compiled.template)
        except checkpoints.DamagedCheckpointError as damage:
            monitor.unreadable(run.job, checkpoint, str(damage))
        else:
            run.restore(losses, checkpoints.load_extras(checkpoint))
            return state
    if run.spec.start:
        state = inherit(compiled, run.spec.start)
    elif run.spec.read_weights:
        state = compiled.with_new_optimizer(compiled.placed(run.spec.read_weights))
    else:
        return compiled.initial_state(run.config.seed)
    run.record_scores(evaluate(compiled, run, state.params))
    return state


def inherit(compiled: CompiledStep, start: Start) -> State:
    template, folder = compiled.template, start.parent.fetch()
    try:
        if start.keeps_optimizer:
            return checkpoints.load(folder, template)[0]
        if start.parent.step is None:
            params = checkpoints.load(folder, template.params)[0]
        else:
            params = checkpoints.load(folder, State(template.params, ()), in_part=True)[0].params
    except checkpoints.DamagedCheckpointError as damage:
        raise InputError(f"The weights of the parent {start.parent.id} are damaged: {damage}") from None
    return compiled.with_new_optimizer(params)


def train(
    compiled: CompiledStep, runs: Sequence[Run], states: list[State], monitor: Monitor, saver: checkpoints.Saver
) -> list[Outcome | None]:
    """Train a pack of runs from one step to one stop. One that diverges leaves the others untouched."""
    state = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states) if len(runs) > 1 else states[0]
    states.clear()  # a pack is a copy, and the originals would hold device memory

    def state_of(index: int) -> State:
        return jax.tree.map(lambda leaf: leaf[index], state) if len(runs) > 1 else state

    total_tokens = total_flops = total_seconds = 0.0
    speed: dict[str, float] = {}
    with closing(prefetched(_calls(compiled, runs))) as calls:
        upcoming = next(calls, None)
        while upcoming and not all(run.divergence for run in runs):
            phase, steps, inputs = upcoming
            if copy := compiled.copies.get(int(steps[0])):
                state = copy_parameter(state, *copy)
            call = compiled.executable(phase, len(runs), state, inputs)

            began = time.perf_counter()
            state, on_device = call(state, inputs, np.int32(len(steps)))
            upcoming = next(calls, None)  # a wait for input counts against the speed
            measured = np.asarray(on_device)[: len(steps)].reshape(len(steps), len(runs), -1)
            seconds = time.perf_counter() - began

            flops = len(steps) * compiled.phases[phase].step_flops
            total_tokens += len(steps) * compiled.phases[phase].step_tokens
            total_flops, total_seconds = total_flops + flops, total_seconds + seconds
            speed = _speed(total_tokens, total_flops, total_seconds, len(runs), compiled.mesh.size)
            for i, run in enumerate(runs):
                if not run.divergence:
                    run.record(measured[:, i, 0], measured[:, i, 1:])
                    is_due = run.step < run.spec.steps and any(run.step % every == 0 for every in run.eval_intervals)
                    if is_due and not run.divergence:
                        run.record_scores(evaluate(compiled, run, state_of(i).params))
                    monitor.advanced(run.job, _progress(run, measured[:, i], flops, seconds, speed))

            stop, save = gather(np.array([monitor.should_stop(), saver.due()])).max(axis=0)  # all processes agree
            if upcoming and (stop or save):
                saver.save((run.job, state_of(i), run) for i, run in enumerate(runs) if not run.divergence)
            if upcoming and stop:
                saver.wait()
                return [_diverged(run) if run.divergence else None for run in runs]
    saver.wait()
    columns = {**speed, **_layout_columns(compiled, len(runs))}
    return [_finish(compiled, run, state_of(i), columns) for i, run in enumerate(runs)]


def _progress(run: Run, measured: np.ndarray, flops: float, seconds: float, speed: dict[str, float]) -> Progress:
    means = dict(zip(("loss", *NORMS), measured.mean(axis=0).tolist(), strict=True))
    lrs = {name: float(lr[0]) for name, lr in run.learning_rates(np.array([run.step - 1])).items()}
    if with_curve := run.step in run.scores or time.monotonic() - run.curve_reported > CURVE_SECONDS:
        run.curve_reported = time.monotonic()
    scores, curve = run.scores.get(run.step, {}), run.curve() if with_curve else {}
    return Progress(run.step, flops, seconds, means | lrs | speed, scores, curve, list(run.spikes))


def read_inputs(compiled: CompiledStep, runs: Sequence[Run], phase: int, steps: np.ndarray) -> Inputs:
    """The steps' inputs on the devices. Each process reads only the rows that its devices hold."""
    padded_steps, rows = compiled.layout.batch_layouts[phase].steps, compiled.local_rows(phase)
    return compiled.device_put(phase, [run.inputs(phase, steps, padded_steps, rows) for run in runs])


def compile_phase(compiled: CompiledStep, run: Run, phase: int, n_runs: int) -> Compiled:
    """A phase's call, from the shapes of its arguments alone."""
    layout, pack = compiled.layout.batch_layouts[phase], (n_runs,) * (n_runs > 1)
    one_row = run.inputs(phase, np.array([run.spec.phases[phase].start]), 1, np.zeros((1, 1), int))

    def shaped(tree: Any, leading: tuple[int, ...], replaced: int) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape[replaced:]), x.dtype), tree)

    batches = shaped(one_row.micro_batches, (layout.steps, *pack, layout.micro_batches, layout.rows), 3)
    inputs = Inputs(batches, *shaped(one_row[1:], (layout.steps, *pack), 1))
    return compiled.executable(phase, n_runs, shaped(compiled.template, pack, 0), inputs)


def _calls(compiled: CompiledStep, runs: Sequence[Run]) -> Iterator[tuple[int, np.ndarray, Inputs]]:
    """Each call's phase, steps and inputs. No call crosses a change of phase, a copy of parameters or a scoring."""
    start, stop = runs[0].step, runs[0].stop
    events = {phase.start for phase in compiled.phases} | set(compiled.copies)
    events |= {step for run in runs for every in run.eval_intervals for step in range(0, stop, every)}
    for first, end in pairwise(sorted({start, stop} | {step for step in events if start < step < stop})):
        phase = sum(other.start <= first for other in compiled.phases) - 1
        most = compiled.layout.batch_layouts[phase].steps
        for step in range(first, end, most):
            steps = np.arange(step, min(step + most, end))
            yield phase, steps, read_inputs(compiled, runs, phase, steps)


def _speed(tokens: float, flops: float, seconds: float, n_runs: int, devices: int) -> dict[str, float]:
    """One run's tokens per second inside compiled calls and, where the peak is known, the whole pack's MFU."""
    speed = {"tokens_per_second": tokens / seconds} if seconds else {}
    if seconds and (peak := peak_flops(jax.devices()[0].device_kind)):
        speed["mfu"] = n_runs * flops / (seconds * peak * devices)
    return speed


def _layout_columns(compiled: CompiledStep, n_runs: int) -> Columns:
    mesh = compiled.layout.mesh
    return {
        "device": jax.devices()[0].device_kind,
        "mesh": f"{mesh.data}x{mesh.fsdp}x{mesh.tensor}" + f"x{mesh.expert}" * (mesh.expert > 1),
        "micro_batches": max(layout.micro_batches for layout in compiled.layout.batch_layouts),
        "pack": n_runs,
        **compiled.task.columns(),
    }


def _diverged(run: Run) -> Outcome:
    return Outcome("diverged", run.step, run.divergence, curve=run.curve(), spikes=run.spikes)


def _finish(compiled: CompiledStep, run: Run, state: State, columns: Columns) -> Outcome:
    """A stretch leaves a checkpoint. A whole run is evaluated, and leaves its weights."""
    if run.divergence:
        return _diverged(run)
    if run.job.stop is not None:
        checkpoints.save(run.job.outputs, state, run.losses, run.extras())
        return Outcome(step=run.step)
    run.record_scores(scores := evaluate(compiled, run, state.params))
    if not math.isfinite(float(scores["loss"] or 0)):
        run.divergence = f"the validation loss was {scores['loss']} after the last step"
        return _diverged(run)
    checkpoints.save(run.job.outputs / WEIGHTS, state.params, run.losses, run.extras())
    if jax.process_index() == 0 and (card := run.task.card()):
        write_atomically(run.job.outputs / WEIGHTS / CARD, json.dumps(card, indent=2))
    columns = {"train_loss": run.train_loss(), **columns}
    return Outcome("done", run.step, None, columns, scores, run.curve(), run.task.details(run.losses), run.spikes)


def evaluate(compiled: CompiledStep, run: Run, params: Arrays) -> Columns:
    """The columns of all the task's evaluators for these weights. The run's state is not touched."""
    outputs = run.job.outputs if jax.process_index() == 0 and run.step == run.spec.steps else None
    if run.step < run.spec.steps:  # a parameter that is still to be copied has no value of its own
        params = params | {to: params[source] for at, (source, to) in compiled.copies.items() if at >= run.step}
    scores: Columns = {}
    for evaluator in run.task.evaluators():
        columns = evaluator(partial(compiled.predict, params), outputs)
        if twice := scores.keys() & columns.keys():
            raise ValueError(f"two evaluators give the column {min(twice)!r}; rename one")
        scores |= columns
    return scores


def rescore(compiled: CompiledStep, run: Run, monitor: Monitor) -> Outcome | None:
    """Evaluate the weights that an earlier job kept."""
    assert run.job.rescore is not None
    try:
        params, losses = checkpoints.load(run.job.rescore / WEIGHTS, compiled.template.params)
    except checkpoints.DamagedCheckpointError as damage:
        monitor.unreadable(run.job, run.job.rescore / WEIGHTS, str(damage))
        return None
    run.restore(losses, checkpoints.load_extras(run.job.rescore / WEIGHTS))
    if any(step not in run.scores for every in run.eval_intervals for step in range(every, run.step, every)):
        cure = "For all of their scores, train them again after `cs-scaling runs remove`."
        monitor.warn(run.job, f"Some runs were trained before, and not scored at these steps. {cure}")
    run.record_scores(scores := evaluate(compiled, run, params))
    if not math.isfinite(float(scores["loss"] or 0)):
        raise ValueError(f"the kept weights have a loss of {scores['loss']} on this validation set")
    return Outcome(
        step=run.spec.steps, scores=scores, curve=run.curve() if run.eval_intervals or 0 in run.scores else {}
    )
