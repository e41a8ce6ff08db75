"""`evaluate`: benchmarks for weights that are already trained."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from cs_scaling.config.benchmarks import Benchmark, Benchmarks
from cs_scaling.config.problems import explain, refusal
from cs_scaling.config.training import TrainingConfig
from cs_scaling.data.benchmarks import read_benchmark
from cs_scaling.errors import InputError
from cs_scaling.io.files import reachable
from cs_scaling.io.tables import csv_text
from cs_scaling.runner import Columns, RunContext, Runner
from cs_scaling.store import Plan, PlannedRun, Store, sweep_status
from cs_scaling.store.locate import open_sweeps, root_of_run
from cs_scaling.store.status import sweep_table
from cs_scaling.study.progress import Display, live_display
from cs_scaling.sweep.hardware import find_hardware
from cs_scaling.sweep.launch import launch
from cs_scaling.sweep.plugins import import_plugins_of, runner_type

if TYPE_CHECKING:
    import pandas as pd

GivenBenchmarks = str | os.PathLike[str] | Sequence[Any] | Mapping[str, Any]
_STORED_AS = "benchmark"
"""The name under which each is scored, so that a file is known by its content whatever it is called."""


@dataclass(frozen=True)
class Evaluation:
    runs: "pd.DataFrame"
    """`sweep`, `run_id`, `params`, `tokens` and `loss`, and the benchmarks' columns."""
    failed: int
    """How many scorings failed: one for each run and benchmark."""
    warnings: tuple[str, ...]


def evaluate(
    runs: str | os.PathLike[str], benchmarks: GivenBenchmarks, *, shots: int = 0, progress: bool = True
) -> "pd.DataFrame":
    """Score the kept weights of a sweep, of all sweeps under a root, or in a run's folder. Nothing is trained.

    `benchmarks` is a JSON Lines file, a list of them, or a mapping from names to them. Gives a row for each run that
    was scored. The columns also join each sweep's results.csv and report, and a file is scored only once for each run.
    With `shots`, a name ends as in `copa_5shot`.
    """
    with live_display(progress, lambda message: warnings.warn(message, stacklevel=5)) as display:
        return evaluate_runs(runs, benchmarks, shots, display).runs


def evaluate_runs(runs: str | os.PathLike[str], given: GivenBenchmarks, shots: int, display: Display) -> Evaluation:
    import pandas as pd

    benchmarks = _checked(given, shots)
    root = root_of_run(path := reachable(runs).resolve())
    store, plans = open_sweeps(root or runs)
    rows, failed = [], 0
    found: list[str] = []
    for plan in plans:
        done = [each for each in sweep_status(plan.runs, store).runs if each.status == "done"]
        chosen = [each for each in done if root is None or each.run.info.run_id == path.name]
        scores, failures, said = _score(plan, [each.run for each in chosen], benchmarks, store, display)
        if scores:
            (stored := store.sweep(plan.name)).add_evaluations(scores)
            stored.save_results(csv_text(sweep_table(stored, sweep_status(plan.runs, store).runs)))
        for row in (each.row() for each in chosen if each.run.info.run_id in scores):
            if own := [name for name, value in scores[str(row["run_id"])].items() if row.get(name, value) != value]:
                said.append(f"The grid of {plan.name} has another {own[0]}, which its table keeps. Give NAME=FILE.")
            shown = {name: row.get(name) for name in ("run_id", "params", "tokens", "loss")}
            rows.append({"sweep": plan.name, **shown, **scores[str(row["run_id"])]})
        failed, found = failed + failures, found + said
    if not (rows or failed):
        raise InputError(f"{runs} has no finished language model whose weights were kept. {' '.join(found)}".strip())
    for warning in dict.fromkeys(found):
        display.warn(warning)
    return Evaluation(pd.DataFrame(rows), failed, tuple(dict.fromkeys(found)))


def _checked(given: GivenBenchmarks, shots: int) -> tuple[Benchmark, ...]:
    try:
        found = TypeAdapter(Benchmarks).validate_python(given, context={"folder": Path.cwd()})
        found = tuple(each.replace(name=f"{each.name}_{shots}shot", shots=shots) if shots else each for each in found)
    except ValueError as error:
        raise refusal([problem.at("") for problem in explain(error, Benchmark, {})]) from None
    if not found:
        raise InputError("Give a benchmark's JSON Lines file, as in --benchmark copa.jsonl.")
    for each in found:
        read_benchmark(each.path)
    return found


def _score(
    plan: Plan, runs: Sequence[PlannedRun], benchmarks: Sequence[Benchmark], store: Store, display: Display
) -> tuple[dict[str, Columns], int, list[str]]:
    """The columns by run id, how many scorings failed, and warnings."""
    if runs:  # another sweep's plug-ins may be gone
        import_plugins_of(plan, Path.cwd())
    if not runs or not issubclass((kind := runner_type(plan.task, Path.cwd())).config_type, TrainingConfig):
        return {}, 0, []
    execution = plan.execution.replace(tensorboard=False, wandb=None, stop_off_track=False)
    hardware = find_hardware(execution, dry_run=False)
    runner = kind(RunContext(execution, hardware, store.data, progress=display.preparing, store=str(store.root)))
    wanted, lost = [], set()
    for run in runs:
        stored = store.run(run.info.run_id)
        for benchmark in benchmarks:
            scoring = _scoring(runner, run, benchmark)
            if stored.result(scoring.info.score_key) or stored.outputs_with_weights():
                wanted.append((benchmark.name, scoring))
            else:
                lost.add(run.info.run_id)
    said = [f"{len(lost)} runs of {plan.name} are not scored, since execution.keep removed their weights."] * bool(lost)
    distinct = tuple({run.key: run for _, run in wanted}.values())
    scoring_plan = replace(plan, runs=distinct, execution=execution, hardware=hardware, forecast=None, trains=False)
    with display.watching(scoring_plan, store, before := sweep_status(distinct, store)):
        launched = launch(scoring_plan, store, before)
    ended = {each.run.key: each for each in launched.status.runs}
    scores: dict[str, Columns] = {}
    for name, run in wanted:
        said += [warning for warning in run.info.warnings if warning not in plan.warnings]
        if (result := ended[run.key].result) is None:
            said.append(f"{run.info.run_id} could not be scored: {ended[run.key].reason}")
            continue
        columns = {key.partition("."): value for key, value in (result.outcome.scores | run.info.columns).items()}
        named = {f"{name}.{rest}": value for (start, _, rest), value in columns.items() if start == _STORED_AS}
        scores.setdefault(run.info.run_id, {}).update(named)
    return scores, launched.status.counts["failed"], [*said, *launched.warnings]


def _scoring(runner: Runner[Any], run: PlannedRun, benchmark: Benchmark) -> PlannedRun:
    alone = [benchmark.replace(name=_STORED_AS).model_dump(mode="json")]
    at_the_end = {"eval_every_steps": None, "eval_every_frac": None}  # only the final weights are scored
    try:
        config = runner.config_type.model_validate(run.config | at_the_end | {"benchmarks": alone})
        info = runner.describe(config)
    except ValueError as error:
        raise InputError(f"The run {run.info.run_id} cannot be scored: {error}") from None
    if info.run_id != run.info.run_id:
        raise InputError(f"The data of the run {run.info.run_id} has changed since it was trained. Put it back.")
    return PlannedRun(run.variant, config.model_dump(mode="json"), info)
