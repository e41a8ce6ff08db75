"""The run that a continued run starts from."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cs_scaling.config.init_from import RUN_ID
from cs_scaling.errors import InputError
from cs_scaling.io.files import reachable
from cs_scaling.runner import WEIGHTS, RunInfo
from cs_scaling.store.locate import root_of_run
from cs_scaling.store.store import Store, StoredRun


@dataclass(frozen=True)
class Parent:
    """A run's final weights or, with a `step`, a checkpoint that was kept of it."""

    id: str
    step: int | None
    task: str
    config: dict[str, Any]
    info: RunInfo | None
    """None for a run that the first release stored, and that no sweep has."""
    stored: StoredRun

    @property
    def trunk(self) -> StoredRun | None:
        return self.stored.store.trunk_of(self.info) if self.info else None

    @property
    def needs(self) -> tuple[str, ...]:
        """The ids under which its files may be."""
        return (self.id, self.trunk.id) if self.trunk and self.step is not None else (self.id,)

    def _place(self) -> Path | None:
        if self.step is not None:
            return self.stored.kept_checkpoints(self.info).get(self.step)
        return (outputs := self.stored.outputs_with_weights()) and outputs / WEIGHTS

    def missing(self) -> str | None:
        """Why a run cannot start from here now."""
        if self._place():
            return None
        steps = ", ".join(map(str, self.stored.kept_checkpoints(self.info)))
        kept = f"It has checkpoints at the steps {steps}; name one as init_from: {{run: {self.id}, step: N}}."
        what = "no final weights" if self.step is None else f"no checkpoint at step {self.step}"
        return f"The run {self.id} has {what}. {kept if steps else 'Train it first, and see execution.keep.'}"

    def fetch(self) -> Path:
        if (place := self._place()) is None:
            raise InputError(self.missing())
        return self.stored.store.fetch(place)


def find_parent(run: str, step: int | None, store: Store | None) -> Parent:
    """`run` is an id in the store, or the folder of a run in any store, or a copy of one."""
    if RUN_ID.fullmatch(run) and store:
        stored, name = store.run(run), run
    else:
        root, name = root_of_run(folder := reachable(run)), folder.name
        stored = Store(root).run(name) if root else StoredRun(Store(folder.parent), name)
    if (result := stored.result()) and result.info:
        return Parent(result.info.run_id, step, result.task, result.config, result.info, stored)
    for sweep in stored.store.sweep_names():
        with suppress(InputError):
            plan = stored.store.sweep(sweep).plan()
            if planned := next((each for each in plan.runs if each.info.run_id == name), None):
                return Parent(name, step, plan.task, planned.config, planned.info, stored)
    if result is None:
        raise InputError(f"there is no run {stored.folder}. Give an id from `cs-scaling runs list`, or a run's folder.")
    if not RUN_ID.fullmatch(name):
        raise InputError(f"{stored.folder} does not say which run it is. Name the folder by the run's id.")
    return Parent(name, step, result.task, result.config, None, stored)
