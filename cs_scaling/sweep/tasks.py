"""Runners and plug-ins, found by name."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cs_scaling.config.kinds import Kinds
from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.runner import Runner
from cs_scaling.sweep.paths import flatten

TASKS = {
    "language_model": "cs_scaling.train.language:LanguageRunner",
    "climate": "cs_scaling.train.climate:ClimateRunner",
    "rollout": "cs_scaling.rollout.runner:RolloutRunner",
}


def import_plugin(name: str, folder: Path) -> Any:
    """Import a module, which may lie in `folder`, or a `.py` file."""
    module = name
    if name.endswith(".py"):
        module, folder = Path(name).stem, (folder / name).parent
    if not name.startswith("cs_scaling.") and str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        importlib.invalidate_caches()
        return importlib.import_module(module)
    except Exception as error:  # it is the user's own code
        raise InputError(f"{name} cannot be imported: {type(error).__name__}: {error}") from error


def runner_type(task: str, folder: Path) -> type[Runner[Any]]:
    module, colon, name = TASKS.get(task, task).rpartition(":")
    if not colon:
        raise InputError(f"unknown task {task!r}. {did_you_mean(task, TASKS)} Name your own as module:Class.")
    found = getattr(import_plugin(module, folder), name, None)
    if not (isinstance(found, type) and issubclass(found, Runner)):
        raise InputError(f"{task} is not a subclass of cs_scaling.runner.Runner.")
    return found


def modules_needed(configs: Iterable[dict[str, Any]]) -> set[str]:
    """The users' own modules that define the kinds which these configs name."""
    classes = [(kind, cls) for family in Kinds.families for kind, cls in family.classes.items()]
    foreign = {kind: cls for kind, cls in classes if not cls.__module__.startswith("cs_scaling.")}
    used = {kind for config in configs for kind in _kinds(config)} if foreign else set()
    # No other process can import a class that was made inside a function, any more than one made in a notebook.
    return {"__main__" if "<" in cls.__qualname__ else cls.__module__ for kind, cls in foreign.items() if kind in used}


def _kinds(config: dict[str, Any]) -> Iterable[str]:
    for path, value in flatten(config):
        if isinstance(value, list):
            yield from _kinds({str(index): item for index, item in enumerate(value)})
        elif path.rpartition(".")[2] == "kind":
            yield value
