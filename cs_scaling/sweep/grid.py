"""A grid file, read and checked as far as that can be done without knowing its task."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from cs_scaling.config.base import Text
from cs_scaling.config.design import DesignConfig, RecipeName, RecordedForecast, ScalingRule, Target, TuningConfig
from cs_scaling.config.execution import ExecutionConfig
from cs_scaling.config.key_paths import KeyPath, assign, split
from cs_scaling.config.problems import explain, refusal
from cs_scaling.errors import InputError
from cs_scaling.io.bucket_path import AnyPath
from cs_scaling.io.files import reachable, read_text
from cs_scaling.io.yaml_file import Document, parse_yaml
from cs_scaling.store.store import RESERVED_NAMES

MAX_BYTES = 1_000_000
PATH_FIELDS = ("path", "validation", "tokenizer", "model.config", "init_from", "init_from.run")
FROM_SET: KeyPath = ("--set",)
"""The origin of a value that every run takes from `--set`."""
_SET_LINE = 0
"""Stands for the line of a value that `--set` has put into a section."""

GridSource = str | os.PathLike[str] | Mapping[str, Any]
"""A grid file, or its contents."""


def _listed(values: object) -> object:
    return list(values) if isinstance(values, list | tuple | range) else [values]


Axes = dict[str, Annotated[list[Any], BeforeValidator(_listed), Field(min_length=1)]]


class Variant(BaseModel):
    """Dotted paths and their values, which move together."""

    model_config = ConfigDict(extra="allow", defer_build=True)
    name: Text | None = None
    grid: Axes = {}


class GridFile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=True)

    name: Text
    """The folder of this sweep's results. By default, the file's stem."""
    task: Text = "language_model"
    """`language_model`, `climate`, `rollout`, or a runner of your own as `module:Class`."""
    plugins: list[Text] = []
    """Modules or `.py` files to import, which register your own models, optimizers and schedules."""
    base: dict[str, Any] = {}
    """One run."""
    grid: Axes = {}
    """Dotted paths and lists of values. Every combination is run."""
    variants: dict[str, Annotated[list[Variant], Field(min_length=1)]] = {}
    """A list of variants, or several named lists. They are crossed with each other and with the grid."""
    design: DesignConfig | None = None
    """A ladder or an IsoFLOP study, in place of listed shapes and lengths. It is crossed with all of the above."""
    rules: dict[str, ScalingRule] = {}
    """Settings that follow size and length, by dotted path, or as `lr` and `warmup_steps`."""
    tune: TuningConfig | None = None
    """Axes that extend themselves."""
    forecast: RecordedForecast | None = None
    """Written by `forecast --write-grid`."""
    execution: ExecutionConfig = ExecutionConfig()
    target: Target | None = None
    """The big run. The sweep ends by writing its grid file, and saying what to expect of it."""
    recipe: RecipeName | None = None
    """Fills in each run's shape, optimizer, learning rates, batch and warmup, wherever this file gives none."""

    @model_validator(mode="before")
    @classmethod
    def _empty_sections_are_absent(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in given.items() if key not in cls.model_fields or value not in (None, [])}

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        if name.lower() in RESERVED_NAMES or not re.fullmatch(r"[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,99}", name):
            raise ValueError(f"{name!r} cannot name this sweep's folder; give another, without slashes")
        return name


@dataclass(frozen=True)
class Grid:
    file: GridFile
    source: str
    folder: Path
    """Where relative paths start."""
    lines: dict[KeyPath, int] = field(default_factory=dict)
    pinned: dict[str, object] = field(default_factory=dict)
    """Values from `--set`, which every run takes."""
    path: Path | None = None
    """The file, with links resolved; None for a grid that was made in Python, or lies in a bucket."""

    def where(self, key_path: KeyPath) -> str:
        return _where(self.source, self.lines, key_path)


def _where(source: str, lines: dict[KeyPath, int], key_path: KeyPath) -> str:
    """The file and line of a key, or of the nearest one around it that the file has."""
    if key_path[:1] == FROM_SET:
        return "--set"
    for length in range(len(key_path), 0, -1):
        if (line := lines.get(key_path[:length])) is not None:
            return "--set" if line == _SET_LINE else f"{source}:{line}"
    return source


def parse_settings(settings: Sequence[str]) -> dict[str, object]:
    """`PATH=VALUE` texts, each value read as YAML."""
    parsed = {}
    for setting in settings:
        path, equals, text = setting.partition("=")
        if not equals or not path.strip():
            raise InputError(f"--set {setting}: write it as PATH=VALUE, such as --set model.hidden_size=64")
        is_glob = text.startswith("*")  # which YAML would take for an alias
        parsed[path.strip()] = text if is_glob else parse_yaml(text, f"--set {path}").value
    return parsed


def execution_settings(workers: int | str | None, executor: str | None, share: bool | None) -> dict[str, object]:
    """The flags that stand for a `--set` under execution, where they were given."""
    given = {"workers": workers, "executor": executor, "share": share}
    return {f"execution.{name}": value for name, value in given.items() if value is not None}


def load_grid(source: GridSource, settings: Mapping[str, object] | None = None) -> Grid:
    """Read a grid file, or take its contents. A setting's path starts at a section, or inside `base`."""
    if isinstance(source, Mapping):
        label, folder, stem, document, real = "grid", Path.cwd(), "sweep", Document(_plain(source)), None
    else:
        path = reachable(source)
        label, stem = os.fspath(source), path.stem
        folder, real = (path.absolute().parent, path.resolve()) if isinstance(path, Path) else (Path.cwd(), None)
        document = parse_yaml(_text_of(path), label)
    if not isinstance(document.value, dict):
        raise InputError(f"{label}: a grid file is a mapping with keys such as base, grid and variants.")
    given, lines, pinned = dict(document.value), document.lines, {}
    if given.get("name") is None:
        given["name"] = stem

    for setting, value in (settings or {}).items():
        section, _, rest = setting.partition(".")
        is_path = setting.endswith(PATH_FIELDS) or "benchmarks" in setting.split(".")
        value = _from_here(value, folder) if is_path else _plain(value)
        axes = given["grid"] if isinstance(given.get("grid"), dict) else {}
        if setting in axes and isinstance(value, list):  # tokens=[1M,2M] replaces that axis
            section, rest = "grid", setting
        if section not in GridFile.model_fields or (section == "base" and rest):  # seed=1 holds for every run
            pinned[rest if section == "base" else setting] = value
            continue
        # grid.seed=[0,1] adds an axis, and execution.pack=4 edits the file's own section
        key_path = ("grid", rest) if section == "grid" and rest else split(setting)
        given, lines = assign(given, key_path, value), lines | {key_path: _SET_LINE}
    if isinstance(given.get("variants"), list) and given["variants"]:  # one list is a mapping of one nameless list
        given["variants"] = {"": given["variants"]}
        lines |= {
            ("variants", "", *key_path[1:]): line for key_path, line in lines.items() if key_path[:1] == ("variants",)
        }
    try:
        file = GridFile.model_validate(given, context={"folder": folder})
    except ValueError as error:
        problems = explain(error, GridFile, given)
        raise refusal(
            [p.at(_where(label, lines, p.path)).replace("variants..", "variants.") for p in problems]
        ) from None
    return Grid(file, label, folder, lines, pinned, real)


def _text_of(path: AnyPath) -> str:
    if not isinstance(path, Path):
        return read_text(path, MAX_BYTES)
    if os.path.isdir(path):  # noqa: PTH112 - pathlib's raises for a long name
        raise InputError(f"{path}: this is a folder. Give the grid file, such as {path.name or 'grid'}.yaml.")
    if path.parent.name == "sweeps" and not os.path.exists(path.parent):  # noqa: PTH110
        raise InputError(f"{path}: there is no such folder here. `cs-scaling examples` writes the ready grid files.")
    return read_text(path, MAX_BYTES)


def _plain(value: Any) -> Any:
    """Configs and arrays inside a grid that was made in Python, as a file would give them."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _from_here(value: object, folder: Path) -> object:
    """A path typed on the command line that exists in the working folder, and not beside the grid, is that one."""

    def found(root: Path) -> bool:
        return any(glob.iglob(str(value), root_dir=root))  # noqa: PTH207 - it may be absolute

    if isinstance(value, str | Path) and found(Path.cwd()) and not found(folder):
        return str(Path.cwd() / value)
    return _plain(value)
