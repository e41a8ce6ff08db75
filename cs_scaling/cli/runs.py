"""`cs-scaling runs`."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from cs_scaling.cli.output import REASONS_SHOWN, JsonFlag, note, print_json, print_table, print_warnings
from cs_scaling.cli.tables import WhereOption, condition
from cs_scaling.errors import InputError
from cs_scaling.io.units import counted, format_bytes, format_count

if TYPE_CHECKING:
    from cs_scaling.store.upkeep import Cleaning

runs = typer.Typer(help="Look after a run store: list, compare, remove and merge its runs.", no_args_is_help=True)
StoreOption = Annotated[str, typer.Option("--out", metavar="DIR|URL", help="The store, as given to sweep.")]
YesFlag = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")]
_LISTED = ("run_id", "sweeps", "status", "params", "tokens", "lr", "seed", "loss", "variant")


@runs.command("list")
def list_(out: StoreOption = "runs", where: WhereOption = None, as_json: JsonFlag = False) -> None:
    """List every run that a sweep has or the store holds."""
    from cs_scaling.study.inventory import Inventory

    table = (found := Inventory(out)).table(condition(where))
    print_warnings(found.store.warnings)
    if as_json:
        return print_json({"runs": table.to_dict("records"), "warnings": found.store.warnings})
    shown = table[[name for name in _LISTED if name in table]].dropna(axis=1, how="all")
    forms: dict[str, Callable[[float], str]] = {"params": format_count, "tokens": format_count, "loss": "{:.4f}".format}
    forms |= {"lr": "{:g}".format, "seed": "{:.0f}".format}
    cells = [shown[name].map(forms.get(name, str), na_action="ignore").fillna("").tolist() for name in shown]
    return print_table(list(shown), zip(*cells, strict=True)) if len(shown) else print("No runs.")


@runs.command()
def show(
    run: Annotated[str, typer.Argument(help="A run's id, the start of that, or its folder.")],
    out: StoreOption = "runs",
    as_json: JsonFlag = False,
) -> None:
    """Show one run: its results, what is kept of it, its spikes and its config."""
    from cs_scaling.config.key_paths import flatten
    from cs_scaling.study.inventory import show_run

    if as_json:
        return print_json(show_run(run, out))
    first, *rest = ((name, value) for name, value in flatten(show_run(run, out)) if value not in (None, "", []))
    return print_table(first, rest)


@runs.command()
def diff(
    first: Annotated[str, typer.Argument(help="A run; or a grid file, for each of its runs that would train.")],
    second: Annotated[str | None, typer.Argument(help="By default, the finished run most like the first.")] = None,
    out: StoreOption = "runs",
    as_json: JsonFlag = False,
) -> None:
    """Say why two runs have different ids, and so why something trains again."""
    from cs_scaling.study.inventory import diff_runs

    found = diff_runs(first, second, out)
    if as_json:
        return print_json({"differences": list(map(asdict, found))})
    for each in found[:REASONS_SHOWN]:
        rows = [(path, *map(json.dumps, values)) for path, values in each.settings.items()]
        print_table(("", each.first, each.second), rows)
        print(*each.reasons, sep="\n", end="\n\n")
    if len(found) > REASONS_SHOWN:
        print(f"And {len(found) - REASONS_SHOWN} more, which --json lists.")
    return None if found else print("The store has every run of this grid.")


@runs.command()
def remove(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Ids, or their starts.")] = None,
    out: StoreOption = "runs",
    where: WhereOption = None,
    yes: YesFlag = False,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove whole runs, with their results. None goes that is running, or that an unfinished run starts from."""
    from cs_scaling.study.inventory import remove_runs

    _clean(partial(remove_runs, ids or (), out, where=condition(where)), yes, dry_run, as_json)


@runs.command()
def gc(
    out: StoreOption = "runs",
    where: WhereOption = None,
    yes: YesFlag = False,
    dry_run: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove the weights and checkpoints that no sweep keeps, and what killed workers left. Every result stays."""
    from cs_scaling.study.inventory import collect_garbage

    _clean(partial(collect_garbage, out, where=condition(where)), yes, dry_run, as_json)


def _clean(clean: Callable[..., "Cleaning"], yes: bool, dry_run: bool, as_json: bool) -> None:
    proposed: list[Cleaning] = []
    say = note if as_json else print

    def confirm(found: "Cleaning") -> bool:
        proposed.append(found)
        for removal in found.removals:
            say(f"{removal.stored.id}  {format_bytes(removal.size):>8}  {removal.what}")
        say(f"That would free {format_bytes(found.size)}.")
        if not (yes or dry_run or sys.stdin.isatty()):
            raise InputError("Nothing was removed, since there is no terminal to ask in. To go ahead, add --yes.")
        return not dry_run and (yes or typer.confirm("Remove these?", err=True))

    done = clean(confirm=confirm)
    for name, reason in done.spared.items():
        say(f"{name} stays: {reason}.")
    say(f"Freed {format_bytes(done.size)}." if done.removals else "Nothing was removed.")
    if as_json:
        listed = proposed[0] if dry_run and proposed else done
        removals = [{"id": each.stored.id, "what": each.what, "bytes": each.size} for each in listed.removals]
        print_json({"removals": removals, "bytes": listed.size, "spared": done.spared, "dry_run": dry_run})


@runs.command()
def merge(
    source: Annotated[str, typer.Argument(metavar="DIR|URL", help="The store to copy from. It is only read.")],
    out: StoreOption = "runs",
    as_json: JsonFlag = False,
) -> None:
    """Copy another store's sweeps and runs into this one. If it is interrupted, run it again."""
    from cs_scaling.study.inventory import merge_stores

    done = merge_stores(source, out)
    print_warnings(done.warnings)
    if as_json:
        return print_json(asdict(done))
    for name, new in done.sweeps.items():
        if new != name:
            print(f"The sweep {name} is called {new} here, since another has its name.")
    return print(
        f"Copied {counted(len(done.copied), 'run or trunk')}." if done.copied else f"{out} had it all already."
    )
