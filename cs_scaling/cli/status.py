"""`cs-scaling status`."""

from dataclasses import asdict
from typing import Annotated

import typer

from cs_scaling.cli.output import REASONS_SHOWN, JsonFlag, print_json, print_table, print_warnings
from cs_scaling.errors import InputError
from cs_scaling.io.units import format_duration

STATUSES = ("done", "running", "pending", "diverged", "failed")


def status(
    folder: Annotated[str, typer.Argument(metavar="[DIR|URL]", help="A sweep's --out, or its own folder.")] = "runs",
    out: Annotated[str | None, typer.Option(metavar="DIR|URL", help="The same, as given to sweep.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show which runs are done, running, diverged or failed, the time left, and whether a big run is on track."""
    from cs_scaling.store import sweep_status
    from cs_scaling.store.locate import open_sweeps
    from cs_scaling.study.watching import tracks

    if out and folder not in ("runs", out):
        raise InputError(f"Give {folder} or --out {out}, and not both. One sweep's folder is {out}/NAME.")
    store, plans = open_sweeps(out or folder)
    statuses = {plan.name: sweep_status(plan.runs, store) for plan in plans}
    tuning = [plan.name for plan in plans if plan.tuning_unfinished]
    watched = {plan.name: tracks(plan, statuses[plan.name].runs, store) for plan in plans}
    print_warnings(store.warnings)
    reasons = {
        name: [(s.run.info.run_id, s.status, s.reason) for s in found.runs if s.reason]
        for name, found in statuses.items()
    }
    if as_json:
        sweeps = {
            name: {"runs": len(found.runs), **{key: found.counts[key] for key in STATUSES}}
            | {"flops_left": found.flops_left, "seconds_left": found.seconds_left, "tuning_unfinished": name in tuning}
            | {"reasons": {run_id: reason for run_id, _, reason in reasons[name]}}
            | {
                "tracks": {
                    run_id: asdict(each) | {"on_track": not each.since} for run_id, each in watched[name].items()
                }
            }
            for name, found in statuses.items()
        }
        totals = {key: sum(found.counts[key] for found in statuses.values()) for key in STATUSES}
        print_json({"runs": sum(totals.values()), **totals, "sweeps": sweeps, "warnings": store.warnings})
        return
    rows = [
        (name, *(found.counts[key] for key in STATUSES), format_duration(left) if (left := found.seconds_left) else "")
        for name, found in statuses.items()
    ]
    print_table(("sweep", *STATUSES, "time left"), rows)
    for name in tuning:
        print(
            f"{name}: tuning is unfinished, or its margin is not reached, so runs may be added. If the sweep has "
            "stopped, run it again."
        )
    for name, its_runs in watched.items():
        for run_id, each in its_runs.items():
            print(f"{name}: {run_id} is {each}")
    for name, ended in reasons.items():
        for run_id, how, reason in ended[:REASONS_SHOWN]:
            print(f"{name}: {run_id} {how}: {reason}")
        if len(ended) > REASONS_SHOWN:
            print(f"{name}: and {len(ended) - REASONS_SHOWN} more, which --json lists")
