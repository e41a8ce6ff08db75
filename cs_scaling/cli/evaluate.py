"""`cs-scaling evaluate`."""

import re
from typing import Annotated

import typer

from cs_scaling.cli.output import JsonFlag, print_json, print_table, print_warnings
from cs_scaling.io.units import format_count


def evaluate(
    runs: Annotated[str, typer.Argument(metavar="RUNS", help="A sweep's folder, a sweep's --out, or a run's folder.")],
    benchmark: Annotated[list[str], typer.Option(metavar="[NAME=]FILE", help="A JSON Lines file. Repeatable.")],
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="FILE")] = None,
    shots: Annotated[int, typer.Option(metavar="N", help="How many solved examples come before each item.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Score kept weights on benchmarks, without training, and add the columns to the sweep's table."""
    from cs_scaling.io.files import is_file, location
    from cs_scaling.study.evaluating import evaluate_runs
    from cs_scaling.study.progress import live_display

    def named(entry: str) -> str | dict[str, str]:
        name, _, path = entry.partition("=")
        return (
            {"name": name, "path": path}
            if path and re.fullmatch(r"[\w.-]+", name) and not is_file(location(entry))
            else entry
        )

    with live_display(True, lambda message: print_warnings([message])) as display:
        found = evaluate_runs(runs, [named(entry) for entry in (*benchmark, *(more or ()))], shots, display)
    rows = found.runs.to_dict("records")
    if as_json:
        print_json({"runs": rows, "failed": found.failed, "warnings": found.warnings})
    elif rows:
        scores = [name for name in found.runs.columns[4:] if not name.endswith((".chance", ".items"))]
        sizes = [[row["run_id"], format_count(row["params"]), format_count(row["tokens"])] for row in rows]
        lines = [[*start, *(f"{row[name]:.4f}" for name in scores)] for start, row in zip(sizes, rows, strict=True)]
        print_table(("run", "params", "tokens", *scores), lines)
    raise typer.Exit(1 if found.failed else 0)
