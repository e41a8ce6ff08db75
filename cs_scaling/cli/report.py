"""`cs-scaling report`."""

from typing import Annotated, Any

import typer

from cs_scaling.cli import tables
from cs_scaling.cli.output import JsonFlag, print_json, print_warnings
from cs_scaling.io.files import GivenPath, location


def report(
    source: Annotated[
        str, typer.Argument(metavar="[DIR|TABLE]", help="A sweep's folder, the --out of several, or any runs table.")
    ] = "runs",
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="By default a sweep's own report.html, or TABLE-report.html here."),
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="B", help="By default the sweep's target, or 10 times the largest run's.")
    ] = None,
    column: tables.ColumnOption = None,
    where: tables.WhereOption = None,
    by: tables.ByOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the HTML report of a sweep, finished or not, or of anyone's table."""
    from cs_scaling.store.locate import holds_sweeps, open_sweeps
    from cs_scaling.study.reporting import load_study, make_report

    flops = None if budget is None else tables.budget("--budget", budget)
    options: dict[str, Any] = {}
    jobs: list[tuple[Any, GivenPath]]
    if holds_sweeps(source):
        options = {"columns": tables.chosen_columns(column), "where": tables.condition(where)}
        store, plans = open_sweeps(source)
        sweeps = [store.sweep(plan.name) for plan in plans]
        jobs = [(source, out)] if out else [(sweep.folder, sweep.report) for sweep in sweeps]
    else:
        jobs = [(tables.read_table(source, column, where), out or f"{location(source).resolve().stem}-report.html")]
    written = []
    for table, path in jobs:
        summary = make_report(load_study(table, **options), path, by, flops)
        written.append({"report": path, **vars(summary)})
        print_warnings(summary.warnings)
        if not as_json:
            print(*summary.answer, f"Report: {path}", sep="\n")
    if as_json:
        print_json({"reports": written})
