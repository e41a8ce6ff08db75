"""`runs`: what a store holds, why two runs differ, and the verbs that remove and copy runs."""

import io
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cs_scaling.config.base import unhashed_fields
from cs_scaling.config.key_paths import flatten
from cs_scaling.config.training import TrainingConfig
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.errors import InputError
from cs_scaling.io.files import GivenPath, is_file, reachable
from cs_scaling.runner import RunInfo
from cs_scaling.store import DEFAULT_ROOT, PlannedRun, RunStatus, Store, merging, sweep_status, upkeep
from cs_scaling.store.locate import open_store, root_of_run, run_named
from cs_scaling.store.status import history_of, runs_table, sweep_table

if TYPE_CHECKING:
    import pandas as pd

_PLACES = ("path", "validation", "run")
_IN_THE_SCORE_KEY = ("eval_tokens", "final_long_window")
_UNHASHED = (unhashed_fields(TrainingConfig) | unhashed_fields(TransformerConfig)) - {"init_from"}
"""`init_from` is marked so only for its path: the rest of it enters the id."""
Confirm = Callable[[upkeep.Cleaning], bool]


class Inventory:
    """Every run that a sweep plans or the store holds, once, with the names of the sweeps that have it."""

    def __init__(self, out: GivenPath) -> None:
        self.store = open_store(out)

    @cached_property
    def sweeps(self) -> dict[str, list[PlannedRun]]:
        return {name: self._planned(name) for name in self.store.sweep_names()}

    @cached_property
    def runs(self) -> dict[str, RunStatus]:
        planned = {run.info.run_id: run for runs in reversed(self.sweeps.values()) for run in runs}
        found = {each.run.info.run_id: each for each in sweep_status(list(planned.values()), self.store).runs}
        return found | {name: self._unplanned(name) for name in self._stored_but(planned)}

    def _planned(self, sweep: str) -> list[PlannedRun]:
        try:
            return list(self.store.sweep(sweep).plan().runs)
        except InputError as error:
            self.store.warnings.append(str(error))
            return []

    def _stored_but(self, known: Container[str]) -> list[str]:
        """A bucket may go on listing a run that was removed."""
        return [name for name in sorted(self.store.run_ids()) if name not in known and self.store.run(name).exists()]

    def _unplanned(self, run_id: str) -> RunStatus:
        if (result := self.store.run(run_id).result()) is None:
            return sweep_status([PlannedRun("", {}, RunInfo(run_id))], self.store).runs[0]
        run = PlannedRun("", result.config, result.info or RunInfo(run_id, result.score_key, result.outcome.step))
        return RunStatus(run, result.outcome.status, result, result.outcome.reason)

    def named(self, start: str) -> RunStatus:
        return self.runs[run_named(start, self.runs, self.store)]

    def table(self, where: str | None = None) -> "pd.DataFrame":
        import pandas as pd

        tables = [self._table_of(name).assign(sweeps=name) for name in self.store.sweep_names()]
        listed = {name for table in tables for name in table.get("run_id", ())}
        others = runs_table(self._unplanned(name) for name in self._stored_but(listed))
        tables = [each for each in (*tables, others.assign(sweeps="")) if len(each)]
        table = pd.concat(tables) if tables else pd.DataFrame(columns=["run_id", "sweeps"])
        names: dict[str, dict[str, None]] = {}
        for run_id, sweep in zip(table["run_id"].tolist(), table.pop("sweeps").tolist(), strict=True):
            names.setdefault(run_id, {})[sweep] = None
        table = table.drop_duplicates("run_id").reset_index(drop=True)
        table.insert(1, "sweeps", [" ".join(each) for each in names.values()])
        if where is None or table.empty:
            return table
        from cs_scaling.laws.tables.runs import column_name
        from cs_scaling.laws.tables.where import matching_rows

        return table[matching_rows(where, lambda name: table[column_name(table, name)])]

    def _table_of(self, sweep: str) -> "pd.DataFrame":
        """A finished sweep's own table is far quicker to read than its results, while they are all still there."""
        import pandas as pd

        rounds_floats = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)  # later ones deprecate the argument
        exactly: dict[str, Any] = {"float_precision": "round_trip"} if rounds_floats else {}
        if csv := self.store.sweep(sweep).final_results():
            with suppress(ValueError, KeyError):  # the user may have edited it
                table = pd.read_csv(io.BytesIO(csv), dtype={"variant": str}, low_memory=False, **exactly)
                keys, backend = (
                    [self.store.run(name).result_key() for name in table["run_id"].tolist()],
                    self.store.backend,
                )
                if table["status"].isin(["done", "diverged"]).all() and all(backend.map(backend.exists, keys)):
                    return table
        return sweep_table(self.store.sweep(sweep), sweep_status(self._planned(sweep), self.store).runs)

    def ids(self, where: str) -> list[str]:
        return list(self.table(where).get("run_id", []))


def list_runs(out: GivenPath = DEFAULT_ROOT, *, where: str | None = None) -> "pd.DataFrame":
    """The runs table of a whole store. `sweeps` names those that have each run; it is blank where none does."""
    return Inventory(out).table(where)


def show_run(run: str, out: GivenPath = DEFAULT_ROOT) -> dict[str, Any]:
    """All that the store knows of a run, named by its id, the start of that, or its folder."""
    if root := root_of_run(folder := reachable(run).resolve()):
        run, out = folder.name, root
    status = (found := Inventory(out)).named(run)
    info = status.run.info
    sweeps = [name for name, runs in found.sweeps.items() if any(each.info.run_id == info.run_id for each in runs)]
    stored, row = found.store.run(info.run_id), status.row(*(found.store.sweep(name).evaluations() for name in sweeps))
    return {
        **{name: value for name, value in row.items() if not name.startswith("config.")},
        "sweeps": sweeps,
        "folder": str(stored.folder),
        "bytes": found.store.backend.size(stored.key),
        "has_weights": bool(stored.weight_keys()),
        "kept_steps": sorted(stored.kept_checkpoints(info)),
        "spikes": history_of(status, found.store)[1],
        "config": status.run.config,
    }


@dataclass(frozen=True)
class Difference:
    """Why two runs have different ids. `settings` has both values of each setting that differs."""

    first: str
    second: str
    settings: dict[str, tuple[object, object]]
    reasons: list[str]


def diff_runs(first: str, second: str | None = None, out: GivenPath = DEFAULT_ROOT) -> list[Difference]:
    """Two runs; or one and the finished run most like it; or the same for each run of a grid file that would train."""
    found = Inventory(out)
    if second is not None:
        return [_difference(found.named(first).run, found.named(second).run)]
    finished = {name: each.run for name, each in found.runs.items() if each.result}
    if of_a_grid := is_file(reachable(first)):
        from cs_scaling.study.study import Study
        from cs_scaling.sweep.grid import load_grid

        planned = Study(load_grid(first), found.store, dry_run=True).plan.runs
        runs = [run for run in planned if run.info.run_id not in finished]
    else:
        runs = [found.named(first).run]
        finished.pop(runs[0].info.run_id, None)
    if runs and not finished:
        raise InputError(f"{found.store.root} has no other finished run to compare with.")
    settings = {name: _settings(run) for name, run in finished.items()}

    def nearest(run: PlannedRun) -> PlannedRun:
        own = _settings(run)
        return finished[min(settings, key=lambda name: len(own ^ settings[name]))]

    return [_difference(nearest(run), run, of_a_grid) for run in runs]


def _settings(run: PlannedRun) -> set[tuple[str, str]]:
    return {(path, repr(value)) for path, value in (*flatten(run.config), *run.info.inputs.items())}


def _difference(first: PlannedRun, second: PlannedRun, of_a_grid: bool = False) -> Difference:
    ours, theirs = dict(flatten(first.config)), dict(flatten(second.config))
    settings = {
        path: (ours.get(path), theirs.get(path)) for path in ours | theirs if ours.get(path) != theirs.get(path)
    }
    reasons = list(_reasons(first, second, list(settings), of_a_grid))
    return Difference(first.info.run_id, second.info.run_id, settings, reasons)


def _reasons(first: PlannedRun, second: PlannedRun, changed: Sequence[str], of_a_grid: bool) -> Iterator[str]:
    if first.info.run_id == second.info.run_id:
        yield "They are the same run."
        return
    harmless = [path for path in changed if {*path.split(".")} & {*_PLACES, *_IN_THE_SCORE_KEY, *_UNHASHED}]
    known = (first.info.inputs.items(), second.info.inputs)
    inputs = [name for name, hashed in known[0] if known[1].get(name, hashed) != hashed]
    if first.info.columns.get("parent") != second.info.columns.get("parent"):
        yield "They start from different weights."
    elif of_a_grid and "seq_len" in second.config and "data" not in second.info.inputs:
        yield "The store has not prepared this data, so it is new, edited or moved. If only moved, it keeps its runs."
    elif not inputs and changed == harmless:
        was_known = first.info.inputs and second.info.inputs
        causes = "the code does" if was_known else "the content of the data does, or the code"
        yield f"No setting in the id differs, so {causes}: a release or a plug-in has raised its `numerics`."
    if decisive := [path for path in changed if path not in harmless]:
        yield f"They differ in {', '.join(decisive)}."
    yield from (f"The content of their {name} differs." for name in inputs)
    if harmless:
        yield f"Paths and scoring are no part of an id: {', '.join(harmless)}."


def remove_runs(
    runs: Sequence[str] = (), out: GivenPath = DEFAULT_ROOT, *, where: str | None = None, confirm: Confirm
) -> upkeep.Cleaning:
    """Remove the named runs, or those that meet `where`, if `confirm` agrees. Gives what was removed.

    A run stays if it is running, or if an unfinished run starts from it.
    """
    if not runs and where is None:
        raise InputError("Name the runs to remove, or give --where.")
    found = Inventory(out)
    named = [found.named(start).run.info.run_id for start in runs]
    chosen = dict.fromkeys(
        named if where is None else (name for name in found.ids(where) if name in named or not named)
    )
    return _if_confirmed(found.store, lambda: upkeep.whole_runs(found.store, chosen), confirm)


def collect_garbage(out: GivenPath = DEFAULT_ROOT, *, where: str | None = None, confirm: Confirm) -> upkeep.Cleaning:
    """Remove the weights and checkpoints that no sweep keeps, if `confirm` agrees. Every result stays."""
    store, only = open_store(out), None if where is None else set(Inventory(out).ids(where))
    return _if_confirmed(store, lambda: upkeep.unwanted(store, only), confirm)


def _if_confirmed(store: Store, look: Callable[[], upkeep.Cleaning], confirm: Confirm) -> upkeep.Cleaning:
    """The store is looked at again afterwards, since a sweep may have begun while the user thought."""
    if not (found := look()).removals or not confirm(found):
        return upkeep.Cleaning((), found.spared)
    return upkeep.carry_out(store, found, look())


def merge_stores(source: GivenPath, out: GivenPath = DEFAULT_ROOT) -> merging.Merge:
    """Copy into the store `out` the sweeps, results and checkpoints that it lacks of `source`."""
    return merging.merge(open_store(source), Store(out))
