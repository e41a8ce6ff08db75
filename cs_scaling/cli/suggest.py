"""`cs-scaling suggest`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from cs_scaling.cli import tables
from cs_scaling.cli.output import JsonFlag, print_json, print_table, print_warnings
from cs_scaling.cli.sweep import OutOption, SetOption
from cs_scaling.io.units import format_count


def suggest(
    grid: Annotated[Path, typer.Argument(help="A grid file that has been swept.")],
    budget: Annotated[str, typer.Option("--spend", "--budget", metavar="B", help="What the next runs may cost.")],
    target: Annotated[
        str | None,
        typer.Option(
            metavar="B", help="The big run's budget. By default the grid's, or 10 times --spend or the largest run."
        ),
    ] = None,
    write_grid: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default NAME-next.yaml, beside the grid.")
    ] = None,
    out: OutOption = "runs",
    settings: SetOption = None,
    where: tables.WhereOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the next runs that most narrow a forecast, as a grid file."""
    from cs_scaling.study import suggesting
    from cs_scaling.sweep.grid import parse_settings

    found = suggesting.suggest(
        grid,
        tables.budget("--spend", budget),
        write_grid,
        target=None if target is None else tables.budget("--target", target),
        out=out,
        set=parse_settings(settings or []),
        where=tables.condition(where),
    )
    print_warnings(found.warnings)
    if as_json:
        print_json(found.to_dict())
        return
    print(found.headline, end="\n\n")
    shown = found.runs.map(format_count).assign(flops=found.runs["flops"].map("{:.3g}".format))
    print_table(list(shown), shown.values)
    print("\nTo train them:", shlex.join(["cs-scaling", "sweep", str(found.path), "--out", out]))
