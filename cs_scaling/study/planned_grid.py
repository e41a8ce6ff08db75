"""The text of the grid file that `plan` writes: short, commented, and meant to be edited."""

import json
from collections.abc import Sequence
from typing import Any

from cs_scaling.config.design import Target
from cs_scaling.config.execution import ExecutionConfig
from cs_scaling.config.models import Model, model_kinds
from cs_scaling.io.units import format_count, format_flops
from cs_scaling.study.ladders import Ladder, LadderSearch, nearest_power_of_two
from cs_scaling.sweep.hardware import find_hardware

MOST_CPU_FLOPS = 1e17
"""A larger budget is for accelerators, whatever machine plans it."""


def planned_grid_text(
    target: Target,
    source: dict[str, Any],
    model: dict[str, Any],
    plugins: Sequence[str],
    search: LadderSearch,
    ladder: Ladder,
    execution: ExecutionConfig,
    spend: float,
) -> str:
    design, days = ladder.design, f", days: {target.days:g}" if target.days else ""
    stop = f", margin: {target.margin:g}, spend: {format_flops(spend, 6)}" if target.margin else ""
    shortest = min(design.tokens or [design.params[0] * min(design.tokens_per_param)])
    lengths = ("tokens", design.tokens) if design.tokens else ("tokens_per_param", design.tokens_per_param)
    on_a_cpu = find_hardware(execution, dry_run=True).platform == "cpu"
    where = execution.model_dump(mode="json", exclude_defaults=True)
    if not on_a_cpu and "dtype" in (model_kinds.class_of(model) or Model).model_fields:
        model = {"dtype": "bfloat16"} | model
    lines = [
        (f"plugins: {_flow(plugins)}" if plugins else "", ""),
        (
            f"target: {{budget: {format_flops(target.budget, 6)}{days}{stop}}}",
            "the big run; the sweep ends with its config",
        ),
        (
            f"recipe: {search.recipe.name}",
            "shape, optimizer, learning rate, batch, warmup; base overrules it",
        ),
        ("base:", ""),
        (f"  data: {_flow(source)}", ""),
        (f"  seq_len: {search.seq_len}", "the big run's too"),
        (
            f"  eval_tokens: {min(2**23, max(2**16, nearest_power_of_two(shortest / 20)))}",
            "validation tokens for each run",
        ),
        ("" if design.tokens else "  eval_every_frac: 0.05", "the ladder's curves say what the big run's should be"),
        (f"  model: {_flow(model)}" if model else "", ""),
        (
            "  optimizer: {kind: muon, orthogonalization: zolotarev}" * (on_a_cpu and target.budget <= MOST_CPU_FLOPS),
            "faster on a CPU; remove it for another optimizer",
        ),
        ("design:", "a ladder; the lengths of each size share their steps"),
        (f"  params: {_counts(design.params)}", ""),
        (f"  {lengths[0]}: {_counts(lengths[1])}", ""),
        (f"  max_flops: {format_flops(design.max_flops)}" if design.max_flops else "", "any larger run is left out"),
        (f"  seeds: {design.seeds}", ""),
        (
            f"tune: {{cheapest: {ladder.rate_checks}, max_flops: {format_flops(spend, 6)}}}" * bool(ladder.rate_checks),
            "checks the learning rate on the cheapest rungs",
        ),
        (f"execution: {_flow(where)}" if where else "", "add slurm: {partition: NAME}" * ("executor" in where)),
    ]
    return "".join(f"{line}{f'  # {comment}' if comment else ''}\n" for line, comment in lines if line)


def _flow(value: Any) -> str:
    """As YAML on one line. Any text but a plain word is quoted."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, str) and value.isidentifier() else json.dumps(value, ensure_ascii=False)


def _counts(values: Sequence[float]) -> str:
    """With a suffix, where that loses no digit."""
    return f"[{', '.join(format_count(each) if float(f'{each:.3g}') == each else str(each) for each in values)}]"
