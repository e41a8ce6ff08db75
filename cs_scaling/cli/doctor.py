"""`cs-scaling doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from cs_scaling.cli.output import JsonFlag, note, print_json
from cs_scaling.cli.sweep import OutOption

if TYPE_CHECKING:
    from cs_scaling.store.checks import Check


def doctor(
    grid: Annotated[str | None, typer.Argument(help="A grid file, whose device and data are then checked.")] = None,
    out: OutOption = "runs",
    as_json: JsonFlag = False,
) -> None:
    """Check this machine's devices, kernels, store and loader, and measure its speed."""
    from cs_scaling.study import diagnosis

    def show(check: "Check") -> None:
        (note if as_json else print)(f"{'ok' if check.ok else 'FAILED':7} {check.name + ':':18} {check.detail}")

    found = diagnosis.doctor(grid, out, on_check=show)
    if as_json:
        print_json({"ok": found.ok, **asdict(found)})
    raise typer.Exit(0 if found.ok else 1)
