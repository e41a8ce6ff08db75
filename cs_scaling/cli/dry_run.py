"""What `sweep --dry-run` prints."""

import gc

from cs_scaling.cli.output import print_json, print_table, print_warnings
from cs_scaling.io.bucket_path import AnyPath
from cs_scaling.io.units import format_bytes, format_count
from cs_scaling.store import RunStatus, Store
from cs_scaling.study import pricing
from cs_scaling.study.pricing import Price
from cs_scaling.sweep.grid import Grid

MOST_LISTED = 24
_COLUMNS = ("params", "tokens", "batch_tokens", "steps", "lr")
_KINDS = ("model", "optimizer")


def show_price(grid: Grid, store: Store, as_json: bool, compiles: bool = False) -> None:
    gc.disable()  # a large plan is millions of objects that all stay alive, so looking for garbage only costs time
    try:
        price = pricing.price(grid, store)
        price = pricing.with_compilation(price, store) if compiles else price
        _show(price, store.sweep(grid.file.name).results, as_json)
    finally:
        gc.enable()


def _show(price: Price, results: AnyPath, as_json: bool) -> None:
    runs = price.status.runs
    cached = sum(each.result is not None for each in runs)
    if as_json:
        print_json(_as_json(price, cached, results))
    else:
        _list_runs(sorted(runs, key=lambda s: (s.run.number("params"), s.run.info.flops, s.run.number("lr"))))
        print(*(f"\n{routing}\n" for routing in price.routings), sep="")
        print(f"Runs:    {len(runs):,}, of which the store holds {cached:,}. Nothing was written.")
        _show_costs(price)
    print_warnings(price.warnings)


def _as_json(price: Price, cached: int, results: AnyPath) -> dict[str, object]:
    time, compiled = price.time, price.compilation
    return {
        "runs": len(price.status.runs),
        "trained": 0,
        "cached": cached,
        "diverged": price.status.counts["diverged"],
        "failed": 0,
        "pending": len(price.status.runs) - cached,
        "flops_requested": price.flops_requested,
        "flops_spent": 0,
        "results": results,
        "flops_shared": price.flops_shared,
        "flops_to_spend": price.status.flops_left,
        "flops_cap": price.flops_cap,
        "device": price.plan.hardware.name,
        "seconds": time and time.seconds,
        "device_seconds": time and time.device_seconds,
        "time_basis": time and time.basis,
        "memory_bytes": price.memory_bytes,
        "memory_bytes_compiled": compiled and compiled.memory_bytes,
        "collective_bytes": compiled and compiled.bytes_sent,
        "compiled_run_id": compiled and compiled.run_id,
        "disk_bytes": price.disk_bytes,
        "disk_kept_bytes": price.disk_kept_bytes,
        "sharing_obstacles": price.obstacles,
        "routings": price.routings,
        "warnings": price.warnings,
        "plan": [
            {"run_id": s.run.info.run_id, "variant": s.run.variant, "status": s.status, "flops": s.run.info.flops}
            | {"devices": s.run.info.devices, **s.run.info.columns}
            for s in price.status.runs
        ],
    }


def _list_runs(runs: list[RunStatus]) -> None:
    ends = MOST_LISTED // 2
    shown = runs if len(runs) <= MOST_LISTED else [*runs[:ends], *runs[-ends:]]
    rows = [_row(each) for each in shown]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    header = [name for name in header if name not in _KINDS or len({row[name] for row in rows}) > 1]
    lines = [[row[name] for name in header] for row in rows]
    if len(shown) < len(runs):
        lines.insert(ends, [f"({len(runs) - len(shown):,} more)", *[""] * (len(header) - 1)])
    print_table(header, lines)


def _row(each: RunStatus) -> dict[str, str]:
    run, model = each.run, each.run.config.get("model")
    shaped = isinstance(model, dict) and {"hidden_size", "num_hidden_layers"} <= model.keys()
    return {
        "run": run.info.run_id,
        "variant": run.variant,
        **{name: part.get("kind", "") if isinstance(part := run.config.get(name), dict) else "" for name in _KINDS},
        "width/depth": "{hidden_size}/{num_hidden_layers}".format(**run.config["model"]) if shaped else "",
        **{name: format_count(value) if (value := run.number(name)) else "" for name in _COLUMNS},
        "seed": str(run.config.get("seed", "")),
        "FLOPs": f"{run.info.flops:.3g}" if run.info.flops else "",
        "devices": str(run.info.devices) if run.info.devices > 1 else "",
        "status": each.status,
    }


def _show_costs(price: Price) -> None:
    if price.flops_requested:
        print(f"FLOPs:   {price.status.flops_left:.3g} to spend, for runs worth {price.flops_requested:.3g}.")
        if price.flops_cap:
            print(
                f"Rounds:  tuning or a margin may add runs, up to {price.flops_cap:.3g} FLOPs in all; they are not "
                "priced here."
            )
        saving = 1 - price.flops_shared / price.flops_requested
        print(f"Sharing: saves {f'{saving:.0%}' if saving > 1e-6 else 'nothing'}.", *price.obstacles)
    if price.time and price.time.seconds:
        print(f"Time:    {price.time}.\n         This rests on {price.time.basis}.")
    if price.memory_bytes:
        there = format_bytes(price.plan.hardware.memory_bytes)
        print(f"Memory:  up to {format_bytes(price.memory_bytes)} on each device, which has {there} usable.")
    if compiled := price.compilation:
        true = format_bytes(compiled.memory_bytes)
        print(f"         By the compiler, {true} for the run {compiled.run_id}, with {compiled.layout}.")
        sent = ", ".join(f"{format_bytes(size)} by {kind}" for kind, size in compiled.bytes_sent.items())
        print(f"Sent:    in each of its steps, {f'from each device {sent}' if sent else 'nothing between devices'}.")
    if price.disk_bytes:
        kept = format_bytes(price.disk_kept_bytes) if price.disk_kept_bytes < price.disk_bytes else "all"
        print(f"Disk:    {format_bytes(price.disk_bytes)} of weights and forks; execution.keep then keeps {kept}.")
