"""`cs-scaling export`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from cs_scaling.cli.output import JsonFlag, print_json, print_warnings
from cs_scaling.cli.sweep import PluginOption


def export(
    run: Annotated[str, typer.Argument(help="A run's id, its start or its folder; or a sweep, for its lowest loss.")],
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="A new folder; by default the run's id.")] = None,
    runs: Annotated[str, typer.Option(metavar="DIR|URL", help="The sweep's --out, where ids are found.")] = "runs",
    step: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A kept checkpoint, for the final weights.")
    ] = None,
    plugin: PluginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a finished run as a Hugging Face model folder, or say which option prevents it."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # reading weights needs no accelerator, and a sweep may hold it
    from cs_scaling.study.export import export_run
    from cs_scaling.sweep.plugins import import_plugin

    for name in plugin or ():
        import_plugin(name, Path.cwd())
    exported = export_run(run, out, runs=runs, step=step)
    print_warnings(exported.warnings)
    if as_json:
        print_json(asdict(exported))
    else:
        print(f"Wrote the run {exported.run_id} to {exported.folder}, as a {exported.architecture}.")
