"""`cs-scaling fit`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cs_scaling.cli import tables
from cs_scaling.cli.output import JsonFlag, print_table
from cs_scaling.errors import InputError
from cs_scaling.io.units import format_count

if TYPE_CHECKING:
    import pandas as pd

_LAWS = (
    "chinchilla, overtraining, kaplan, coupled, power, broken, isoflop, envelope, data_constrained, hyperparameters, "
    "multi_power, downstream, routed or joint_experts."
)


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def fit(
    table: tables.TableArgument,
    law: Annotated[str, _option("NAME", _LAWS)] = "chinchilla",
    objective: Annotated[str | None, _option("NAME", "huber (the usual default), squares or log_squares.")] = None,
    budget: tables.BudgetOption = None,
    target_loss: Annotated[list[float] | None, _option("LOSS", "Find the cheapest run that reaches it.")] = None,
    inference_tokens: tables.InferenceOption = None,
    unique_tokens: Annotated[str | None, _option("COUNT", "The data available to an allocation.")] = None,
    x: Annotated[str | None, _option("COLUMN", "The input of power, broken or downstream.")] = None,
    y: Annotated[str | None, _option("COLUMN", "The output of power, broken or downstream.")] = None,
    method: Annotated[str | None, _option("NAME", "isoflop: akima or parabola. downstream: error or accuracy.")] = None,
    fix: Annotated[list[str] | None, _option("NAME=VALUE", "Hold a coefficient, as in E=0. Repeatable.")] = None,
    resamples: Annotated[int | None, _option("N", "Bootstrap size: 1,000 for most laws; 0 for none.")] = None,
    seed: Annotated[int, _option("N", "The bootstrap's seed.")] = 0,
    save: Annotated[Path | None, _option("FILE", "Write the law as JSON, for load_law.")] = None,
    column: tables.ColumnOption = None,
    where: tables.WhereOption = None,
    by: tables.ByOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit one law to a table of runs, with 90% intervals, and allocate budgets."""
    from cs_scaling import laws

    if save and by:
        raise InputError("--save writes one law, and --by fits several. Pick one group with --where.")
    if save and save.exists() and (save.is_dir() or (table.exists() and save.samefile(table))):
        raise InputError(f"--save {save}: that is a folder or the table itself. Name a new file, such as law.json.")
    goals: list[dict[str, float]] = [{"flops": tables.budget("--budget", text)} for text in budget or ()]
    goals += [{"loss": loss} for loss in target_loss or ()]
    load = tables.amounts(inference_tokens=inference_tokens, unique_tokens=unique_tokens)
    if load and not goals:
        raise InputError("--inference-tokens and --unique-tokens shape an allocation. Add --budget or --target-loss.")
    fixed = {name: tables.number("--fix", text) for name, text in tables.pairs("--fix", fix, "E=0").items()}
    given: dict[str, Any] = {"x": x, "y": y, "method": method, "fixed": fixed}
    options = {name: value for name, value in given.items() if value}

    def analyse(runs: "pd.DataFrame", label: str) -> tables.Result:
        fitted = laws.fit(runs, law, objective=objective, resamples=resamples, seed=seed, **options)
        allocations = [asdict(fitted.allocate(**goal, **load)) for goal in goals]
        if save:
            fitted.save(save)
        return fitted.to_dict() | {"allocations": allocations}

    groups = tables.groups(tables.read_table(table, column, where), by)
    tables.print_results(tables.analyse_each(groups, by, analyse), by, as_json, _show)


def _between(ends: tuple[float, float] | None) -> str:
    return " to ".join(map(format_count, ends)) if ends else ""


def _show(result: tables.Result) -> None:
    print(f"{result['law']}: {result['formula']}")
    print(f"{result['n_runs']} runs, mean error {result['mean_error']:.2%}, ", end="")
    print(f"{result['objective_name']} objective {result['objective']:.7g}\n")
    intervals = {name: f"{low:.4g} to {high:.4g}" for name, (low, high) in result["intervals"].items()}
    rows = [(name, f"{value:.7g}", intervals.get(name, "")) for name, value in result["coefficients"].items()]
    print_table(("coefficient", "value", "90% interval" if intervals else ""), rows)
    if result["allocations"]:
        _show_allocations(result["allocations"])
    tables.show_excluded(result["excluded"])


def _show_allocations(allocations: list[tables.Result]) -> None:
    columns = {
        "FLOPs": [f"{best['flops']:.3g}" for best in allocations],
        "params": [format_count(best["params"]) for best in allocations],
        "tokens": [format_count(best["tokens"]) for best in allocations],
        "loss": [f"{best['loss']:.5g}" for best in allocations],
        "params, 90% interval": [_between(best["params_interval"]) for best in allocations],
        "params within 0.5% of that loss": [_between(best["nearly_as_good"]) for best in allocations],
    }
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    print()
    print_table(list(filled), zip(*filled.values(), strict=True))
    print("These figures assume that the law is exact. For tested ranges, use `forecast`.")
