"""`cs-scaling forecast`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cs_scaling.cli import tables
from cs_scaling.cli.output import JsonFlag, note, print_table
from cs_scaling.errors import InputError
from cs_scaling.io.units import format_count

if TYPE_CHECKING:
    import pandas as pd


def forecast(
    table: tables.TableArgument,
    at: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Runs to predict: two of params, tokens and flops.")
    ] = None,
    budget: tables.BudgetOption = None,
    inference_tokens: tables.InferenceOption = None,
    unique_tokens: Annotated[
        str | None, typer.Option(metavar="COUNT", help="How much data there is; repeats count for less.")
    ] = None,
    max_params: Annotated[str | None, typer.Option(metavar="COUNT", help="The largest size to choose.")] = None,
    max_params_total: Annotated[
        str | None, typer.Option(metavar="COUNT", help="The same, with every expert counted.")
    ] = None,
    score: Annotated[str | None, typer.Option(metavar="COLUMN", help="An accuracy to forecast too.")] = None,
    via: Annotated[str | None, typer.Option(metavar="COLUMN", help="That task's own loss, such as its bpb.")] = None,
    law: Annotated[str | None, typer.Option(metavar="NAME", help="Use this law alone.")] = None,
    write_grid: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the best run for --budget as a grid file.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="GRID", help="The data and optimizer to write, for a table from elsewhere.")
    ] = None,
    devices: Annotated[int | None, typer.Option(metavar="N", help="How many the written run may have.")] = None,
    days: Annotated[float | None, typer.Option(metavar="N", help="How long the written run may take.")] = None,
    column: tables.ColumnOption = None,
    where: tables.WhereOption = None,
    by: tables.ByOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict larger runs, with 90% ranges from backtests on the table itself.

    Without --at or --budget, predicts the best run at ten times the largest one's compute.
    """
    from cs_scaling import laws
    from cs_scaling.laws.targets import load_targets, only_length, targets_by_group

    budgets = [tables.budget("--budget", text) for text in budget or ()]
    limits = tables.amounts(
        inference_tokens=inference_tokens,
        unique_tokens=unique_tokens,
        max_params=max_params,
        max_params_total=max_params_total,
    )
    if write_grid and (len(budgets) != 1 or by):
        raise InputError("--write-grid takes one --budget, and no --by; choose a group with --where.")
    for flag, value in (("--recipe", recipe), ("--devices", devices), ("--days", days)):
        if value is not None and not write_grid:
            raise InputError(f"{flag} is for --write-grid; add that, or remove it.")
    runs = tables.read_table(table, column, where)
    groups, targets = tables.groups(runs, by), {}
    if at is not None:
        wanted = load_targets(at, tables.chosen_columns(column), only_length(runs))
        targets = targets_by_group(wanted, runs, by) if by else {"": wanted}
        if not budgets and (unasked := [label for label in groups if label not in targets]):
            note(f"{at} asks nothing about {by} = {', '.join(unasked)}.")
            groups = {label: rows for label, rows in groups.items() if label in targets}

    def analyse(rows: "pd.DataFrame", label: str) -> tables.Result:
        found = laws.forecast(rows, targets.get(label), budgets, law=law, score=score, via=via, **limits)
        if found.no_best_size and found.predictions.empty:
            raise laws.NoBestSizeError.of(rows, found.no_best_size)
        if write_grid is None:
            return found.to_dict()
        from cs_scaling.study.scaling_up import scale_up

        big = scale_up(found, rows, budgets[0], write_grid, recipe, devices, days)
        return found.to_dict() | {"grid": big.to_dict(), "warnings": list(big.warnings)}

    tables.print_results(tables.analyse_each(groups, by, analyse), by, as_json, _show)


def _show(result: tables.Result) -> None:
    print(f"From {result['n_runs']} runs: {result['method']}\n")
    _show_runs(result["predictions"])
    if score := result.get("score"):
        _show_scores(score, result["predictions"])
    if result.get("by_experts"):
        print("\nThe best run with each number of experts.")
        _show_runs(result["by_experts"])
    if sized := [run for run in result["predictions"] if not math.isnan(run.get("params_low", math.nan))]:
        print("\nThe best size, and how much higher the loss is at each end of its range.")
        print_table(
            ("FLOPs", "params", "90% range", "cost"),
            [
                (f"{run['flops']:.3g}", format_count(run["params"]),
                 f"{format_count(run['params_low'])} to {format_count(run['params_high'])}",
                 f"{run['params_low_cost']:.2%} and {run['params_high_cost']:.2%}")
                for run in sized
            ],
        )  # fmt: skip
    if folds := result["backtest"]["folds"]:
        print("\nBacktest: fit the smaller runs, and predict the others.")
        print_table(
            ("fitted", "hidden", "reach", "mean error", "bias"),
            [
                (fold["fitted"], fold["hidden"], f"{format_count(fold['reach'])}×", f"{fold['mean_error']:.2%}",
                 f"{fold['bias']:+.2%}")
                for fold in folds
            ],
        )  # fmt: skip
    tables.show_excluded(result["excluded"])
    if "grid" in result:
        print("", *result["grid"]["notes"], sep="\n")
        print(f"Wrote {result['grid']['path']}. To train it: {result['grid']['command']}")


def _show_runs(runs: list[dict[str, float]]) -> None:
    """Without the columns that these runs lack."""
    columns: dict[str, tuple[str, Callable[[dict[str, float]], str]]] = {
        "experts": ("experts", lambda run: f"{run['experts']:g}"),
        "params": ("params", lambda run: format_count(run["params"])),
        "in all": ("params_total", lambda run: format_count(run["params_total"]) if run["params_total"] > 0 else ""),
        "tokens": ("tokens", lambda run: format_count(run["tokens"])),
        "FLOPs": ("flops", lambda run: f"{run['flops']:.3g}"),
        "loss": ("loss", lambda run: f"{run['loss']:.5g}"),
        "90% range": ("low", lambda run: f"{run['low']:.4g} to {run['high']:.4g}"),
        "reach": ("reach", lambda run: f"{format_count(run['reach'])}× the largest run"),
    }
    shown = {title: show for title, (name, show) in columns.items() if any(run.get(name, 0) > 0 for run in runs)}
    print_table(tuple(shown), [[show(run) for show in shown.values()] for run in runs])


def _show_scores(score: tables.Result, runs: list[dict[str, float]]) -> None:
    def ranged(run: dict[str, float], name: str) -> str:
        values = (run[name + end] for end in ("", "_low", "_high"))
        return "still at chance" if math.isnan(run[name]) else "{:.4g} ({:.4g} to {:.4g})".format(*values)

    ways = " and ".join(f"{way['via']} ({way['weight']:.0%})" for way in score["ways"])
    print(f"\nThe score ({score['read_as']}) through {ways}, with 90% ranges.")
    names = {"score": score["column"]} | ({"via": score["via"]} if score["via"] else {})
    rows = [(format_count(run["params"]), *(ranged(run, name) for name in names)) for run in runs]
    print_table(("params", *names.values()), rows)
