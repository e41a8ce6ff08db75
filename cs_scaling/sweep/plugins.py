"""Tasks' runners and users' plug-ins, imported by name in the launcher and again in each worker."""

import filecmp
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from cs_scaling.config.key_paths import flatten
from cs_scaling.config.kinds import Kinds
from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.io.files import typed_path
from cs_scaling.runner import RunContext, Runner
from cs_scaling.store import Plan, Store
from cs_scaling.sweep.grid import Grid
from cs_scaling.sweep.hardware import find_hardware

TASKS = {
    "language_model": "cs_scaling.tasks.language.runner:LanguageRunner",
    "climate": "cs_scaling.tasks.climate.runner:ClimateRunner",
    "rollout": "cs_scaling.rollout.runner:RolloutRunner",
}


def make_runner(
    grid: Grid, store: Store, dry_run: bool = False, progress: Callable[[str, float], None] | None = None
) -> Runner[Any]:
    """The grid's runner, with its plug-ins imported and its hardware found."""
    section = "plugins"
    try:
        for plugin in grid.file.plugins:
            import_plugin(plugin, grid.folder)
        section = "task"
        runner = runner_type(grid.file.task, grid.folder)
        section = "execution"
        hardware = find_hardware(grid.file.execution, dry_run)
    except InputError as error:
        raise InputError(f"{grid.where((section,))}: {error}") from None
    return runner(RunContext(grid.file.execution, hardware, store.data, dry_run, progress, store=str(store.root)))


def import_plugin(name: str, folder: Path) -> ModuleType:
    """Import a module, which may lie in `folder`, or a `.py` file."""
    module, file = name, None
    if name.endswith(".py"):
        file = folder / typed_path(name)
        module, folder = file.stem, file.parent
    if not name.startswith("cs_scaling.") and str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        importlib.invalidate_caches()
        imported = importlib.import_module(module)
    except Exception as error:  # it is the user's own code
        raise InputError(f"{name} cannot be imported: {type(error).__name__}: {error}") from error
    if file and file.is_file() and not _is_from(imported, file):
        raise InputError(f"{name} is hidden by another module named {module}, which Python finds first. Rename it.")
    return imported


def import_plugins_of(plan: Plan, folder: Path) -> None:
    """Those of a stored plan, but for any that lived in a script or notebook."""
    for plugin in (*plan.plugins, *(module for module in plan.modules if module != "__main__")):
        import_plugin(plugin, folder)


def _is_from(module: ModuleType, file: Path) -> bool:
    """Whether a module was imported from this file, or from a copy of it."""
    source = Path(getattr(module, "__file__", None) or "")
    return source.is_file() and filecmp.cmp(source, file)


def runner_type(task: str, folder: Path) -> type[Runner[Any]]:
    module, colon, name = TASKS.get(task, task).rpartition(":")
    if not colon:
        raise InputError(f"unknown task {task!r}. {did_you_mean(task, TASKS)} Name your own as module:Class.")
    found = getattr(import_plugin(module, folder), name, None)
    if not (isinstance(found, type) and issubclass(found, Runner)):
        raise InputError(f"{task} is not a subclass of cs_scaling.runner.Runner.")
    return found


def task_name(grid: Grid, runner: Runner[Any]) -> str:
    """The name by which a worker finds this runner."""
    return f"{type(runner).__module__}:{type(runner).__name__}" if ":" in grid.file.task else grid.file.task


def portable_plugins(grid: Grid) -> Iterator[str]:
    """Those that lie beside the grid file become whole paths, and so does the file of a task of the user's own."""
    own_task = grid.file.task.rpartition(":")[0]
    for name in filter(None, [*grid.file.plugins, own_task]):
        file = getattr(sys.modules.get(name), "__file__", None)
        if name.endswith(".py"):
            yield str(grid.folder / typed_path(name))
        elif file and Path(file).parent == grid.folder and name != "__main__":
            yield file
        elif name != own_task:
            yield name


def needs_this_process(plan: Plan) -> bool:
    """Whether a plug-in lives in a notebook or script, where no other process can import it."""
    return "__main__" in plan.modules or plan.task.startswith("__main__:")


def modules_needed(configs: Iterable[dict[str, Any]]) -> tuple[str, ...]:
    """The users' own modules that define the kinds which these configs name."""
    used = {cls for config in configs for cls in plugin_classes(config)}
    # No other process can import a class that was made inside a function, any more than one made in a notebook.
    return tuple(sorted({"__main__" if "<" in cls.__qualname__ else cls.__module__ for cls in used}))


def plugin_classes(config: dict[str, Any]) -> list[type]:
    """The users' own classes among the kinds that a config names."""
    classes = [(kind, cls) for family in Kinds.families for kind, cls in family.classes.items()]
    foreign = {kind: cls for kind, cls in classes if not cls.__module__.startswith("cs_scaling.")}
    return [foreign[kind] for kind in _kinds(config) if kind in foreign] if foreign else []


def _kinds(config: dict[str, Any]) -> Iterable[str]:
    for path, value in flatten(config):
        if isinstance(value, list):
            yield from _kinds({str(index): item for index, item in enumerate(value)})
        elif path.rpartition(".")[2] == "kind":
            yield value
