"""Whole configs as a short grid file that runs from wherever it lies."""

import io
import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from cs_scaling.config.base import digest
from cs_scaling.config.key_paths import KeyPath, flatten, leaves, look_up, split
from cs_scaling.config.training import TrainingConfig
from cs_scaling.errors import InputError
from cs_scaling.io.bucket_path import AnyPath
from cs_scaling.io.files import GivenPath, location, write_atomically
from cs_scaling.store import DEFAULT_ROOT, Plan
from cs_scaling.study.sizing import SHAPE
from cs_scaling.sweep.grid import GridFile

_ALWAYS_SHOWN = {"kind", *SHAPE[:3], "peak_value", "seq_len", "batch_size", "seed"}
_SET_BY_A_RECIPE = {"qk_norm", "decay_frac", "warmup_steps", "adam_peak_value", "weight_decay"}
_LINE = 100


def grid_text(
    plan: Plan, runs: Sequence[tuple[str, dict[str, Any]]], comments: Sequence[str], **sections: object
) -> str:
    """A grid of these named runs, with the task, plug-ins and execution of `plan`."""
    base = _common_to([config for _, config in runs])
    execution = plan.execution.model_dump(mode="json", exclude_defaults=True, exclude={"workers"})
    shown = _ALWAYS_SHOWN | _SET_BY_A_RECIPE if plan.recipe else _ALWAYS_SHOWN
    grid = {
        "name": sections.pop("name", None),
        "task": None if plan.task == GridFile.model_fields["task"].default else plan.task,
        "plugins": list(plan.plugins),
        "base": _without_defaults({"model": None, "data": None} | base, shown),  # in the order that people write them
        "variants": [_variant(name, config, base) for name, config in runs] if len(runs) > 1 else None,
        **sections,
        "execution": execution,
    }
    yaml, text = YAML(), io.StringIO()
    yaml.width = 10_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump({name: _styled(section) for name, section in grid.items() if section}, text)
    lines = [line for comment in comments for line in comment.splitlines()]
    return "".join([*(f"# {line}\n" for line in lines), text.getvalue()])


def as_typed(path: AnyPath) -> str:
    """From this folder, if the path lies within it."""
    return str(path.relative_to(Path.cwd()) if isinstance(path, Path) and path.is_relative_to(Path.cwd()) else path)


def sweep_command(grid: AnyPath, out: GivenPath) -> str:
    """What to type, in this folder, to train a grid file."""
    file, root = as_typed(grid), as_typed(location(out))
    return shlex.join(["cs-scaling", "sweep", file, *(() if root == DEFAULT_ROOT else ("--out", root))])


def save_grid(path: AnyPath, text: str) -> None:
    """Write the file, unless that would replace anyone's own work."""
    if path.is_dir() or (path.exists() and not _is_as_written(path.read_text(encoding="utf-8", errors="replace"))):
        raise InputError(
            f"{path} exists, and cs-scaling did not write it, or it was edited since. Give another name, or remove it."
        )
    write_atomically(path, _signed(text))


def _signed(text: str) -> str:
    return f"# Written by cs-scaling ({digest(text)}).\n{text}"


def _is_as_written(text: str) -> bool:
    return text == _signed(text.partition("\n")[2])


def _common_to(configs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The last, less any field that another leaves unnamed, as a dense run does `num_experts`."""
    base = configs[-1]
    for path in [split(name) for name, _ in flatten(base)]:
        sections = (look_up(config, path[:-1]) for config in configs)
        if any(isinstance(section, dict) and path[-1] not in section for section in sections):
            base = _without(base, path)
    return base


def _variant(name: str, config: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    changes = {path: value for path, value in flatten(config) if value != look_up(base, split(path))}
    return ({"name": name} if name else {}) | changes


def _without_defaults(config: dict[str, Any], shown: set[str]) -> dict[str, Any]:
    """Less every value whose absence means the same. Asking the config is safer than knowing each default."""
    meant = TrainingConfig.model_validate(config)
    for path, value in list(leaves(config)):
        if value is None or path[-1] not in shown:
            shorter = _without(config, path)
            try:
                config = shorter if TrainingConfig.model_validate(shorter) == meant else config
            except ValueError:
                continue
    return config


def _without(tree: Any, path: KeyPath) -> Any:
    if isinstance(tree, list):
        return [_without(item, path[1:]) if index == path[0] else item for index, item in enumerate(tree)]
    inner = _without(tree[path[0]], path[1:]) if len(path) > 1 else None
    return {key: inner if key == path[0] else item for key, item in tree.items() if key != path[0] or inner}


def _styled(value: Any, in_list: bool = False) -> Any:
    """Short collections on one line, and a list's items each on one. Text that could be misread is quoted."""
    if isinstance(value, str):
        return value if value.isidentifier() and value.islower() else DoubleQuotedScalarString(value)
    if not isinstance(value, Mapping | list | tuple):
        return value
    styled: CommentedMap | CommentedSeq
    if isinstance(value, Mapping):
        styled = CommentedMap({key: _styled(item) for key, item in value.items()})
    else:
        styled = CommentedSeq([_styled(item, in_list=True) for item in value])
    is_numbers = isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value)
    if in_list or is_numbers or len(json.dumps(value)) < _LINE:
        styled.fa.set_flow_style()
    return styled
