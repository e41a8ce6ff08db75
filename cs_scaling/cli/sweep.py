"""`cs-scaling sweep`."""

import signal
from typing import TYPE_CHECKING, Annotated

import typer

from cs_scaling.cli.output import REASONS_SHOWN, JsonFlag, note, print_json, print_warnings
from cs_scaling.errors import InputError
from cs_scaling.io.units import counted

if TYPE_CHECKING:
    from cs_scaling.study.study import Study, StudyResult

PluginOption = Annotated[
    list[str] | None, typer.Option(metavar="MODULE", help="A module or .py file, as under `plugins`. Repeatable.")
]
OutOption = Annotated[str, typer.Option(metavar="DIR|URL", help="Where runs are stored; sweeps under it share them.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="PATH=VALUE", help="Change one value of the grid file.")
]


def sweep(
    grid: Annotated[str, typer.Argument(help="The grid file.")],
    out: OutOption = "runs",
    settings: SetOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and price the grid; write nothing.")] = False,
    workers: Annotated[str | None, typer.Option(metavar="N|auto", help="How many runs at once.")] = None,
    executor: Annotated[str | None, typer.Option(metavar="local|slurm", help="Where to run.")] = None,
    no_share: Annotated[bool, typer.Option("--no-share", help="Train every run from its first step.")] = False,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop at the first run that fails.")] = False,
    as_json: JsonFlag = False,
    compiles: Annotated[
        bool, typer.Option("--compile", help="With --dry-run: compile the largest run for execution.device.")
    ] = False,
) -> None:
    """Train the runs of a grid that are missing, fit the law, and write a table and a report."""
    from cs_scaling.store import Store
    from cs_scaling.study.progress import live_display
    from cs_scaling.study.study import Study
    from cs_scaling.sweep.grid import execution_settings, load_grid, parse_settings

    if compiles and not dry_run:
        raise InputError("--compile belongs to a dry run; add --dry-run.")
    flags = execution_settings(workers, executor, False if no_share else None)
    loaded, store = load_grid(grid, parse_settings(settings or []) | flags), Store(out)
    if dry_run:
        from cs_scaling.cli.dry_run import show_price

        show_price(loaded, store, as_json, compiles)
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, so that workers save first
    try:
        with live_display(True, lambda message: print_warnings([message])) as display:
            study = Study(loaded, store, progress=display.preparing)
            result = study.run(display, fail_fast)
    except KeyboardInterrupt:
        note("Stopped. Run the same command to go on from here.")
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    _show(study, result, as_json)
    raise typer.Exit(1 if result.launch.status.counts["failed"] else 0)


def _show(study: "Study", result: "StudyResult", as_json: bool) -> None:
    launched, counts = result.launch, result.launch.status.counts
    for (status, reason), rows in list(result.runs.groupby(["status", "reason"]))[:REASONS_SHOWN]:
        others = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
        note(f"{status}: {rows['run_id'].iloc[0]}{others}: {reason}")
    big = result.summary.big_run
    pending = counts["pending"] + counts["running"]
    summary = {
        "runs": len(result.runs),
        "trained": launched.trained,
        "cached": len(result.runs) - launched.trained - counts["failed"] - pending,
        "diverged": counts["diverged"],
        "failed": counts["failed"],
        "pending": pending,
        "flops_requested": result.runs["flops"].sum(),
        "flops_spent": launched.flops_spent,
        "results": study.stored.results,
        "report": study.stored.report,
        "answer": result.summary.answer,
        **({"big_run": big} if big else {}),
        "warnings": [*study.plan.warnings, *launched.warnings, *result.summary.warnings],
    }
    print_warnings(result.summary.warnings)
    if as_json:
        print_json(summary)
        return
    runs = counted(len(result.runs), "run")
    print(runs + ": {trained} trained, {cached} cached; {diverged} diverged, {failed} failed.".format(**summary))
    if pending:
        print(f"Stopped at the first failure, with {counted(pending, 'run')} to go.")
    if summary["flops_requested"]:
        print("Spent {flops_spent:.3g} FLOPs for runs worth {flops_requested:.3g}.".format(**summary))
    decision = [*big["notes"], f"To train it: {big['command']}"] if big else []
    rest = [sentence for sentence in result.summary.answer if sentence not in decision]
    print(*rest, f"Table:  {study.stored.results}", f"Report: {study.stored.report}", sep="\n")
    if decision:
        print("", *decision, sep="\n")
