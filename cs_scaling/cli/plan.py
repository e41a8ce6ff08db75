"""`cs-scaling plan`."""

from pathlib import Path
from typing import Annotated

import typer

from cs_scaling.cli import tables
from cs_scaling.cli.output import JsonFlag, print_json, print_warnings
from cs_scaling.cli.sweep import OutOption, PluginOption


def plan(
    budget: Annotated[str, typer.Option(metavar="B", help='The big run\'s: FLOPs, or as in "2000 H100-hours".')],
    write_grid: Annotated[Path, typer.Option(metavar="FILE", help="The grid file to write.")] = Path("study.yaml"),
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Text or token files. By default, Python's standard library.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="bytes, bpe, a Hugging Face name or a tokenizer.json.")
    ] = None,
    vocab_size: Annotated[str | None, typer.Option(metavar="COUNT", help="Of a BPE, or of token files.")] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME|PATH", help="A plug-in's kind, a config.json to scale down, or '{num_experts: 8}'."),
    ] = None,
    plugin: PluginOption = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Such as H100. By default, what is here.")] = None,
    devices: Annotated[int | None, typer.Option(metavar="N", help="How many of them you have.")] = None,
    days: Annotated[float | None, typer.Option(metavar="N", help="How long the big run may take.")] = None,
    spend: Annotated[
        str | None, typer.Option(metavar="B", help="The study's cap: 5% of the budget, or up to 25% of a tiny one.")
    ] = None,
    margin: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Start small, and stop once the range is this narrow, as in 3%.")
    ] = None,
    out: OutOption = "runs",
    as_json: JsonFlag = False,
) -> None:
    """Write and price a study whose sweep says what to train for a budget."""
    from cs_scaling.study import planning
    from cs_scaling.study.grid_writing import sweep_command

    study = planning.plan(
        budget,
        write_grid,
        data=data,
        tokenizer=tokenizer,
        vocab_size=None if vocab_size is None else round(tables.amount("--vocab-size", vocab_size)),
        model=model,
        plugins=plugin or (),
        device=device,
        devices=devices,
        days=days,
        spend=spend,
        margin=margin,
        out=out,
    )
    print_warnings(study.warnings)
    if as_json:
        print_json(vars(study))
    else:
        print(*study.notes, f"Wrote {study.grid}. To train it: {sweep_command(study.grid, out)}", sep="\n")
