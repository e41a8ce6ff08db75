"""Copying one store into another. Each folder appears whole, so a merge that was cut short can simply be repeated."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from cs_scaling.errors import InputError
from cs_scaling.store.store import PLUGIN_VERSIONS, Store, StoredRun
from cs_scaling.store.upkeep import leased


@dataclass
class Merge:
    """The ids of the runs and trunks that gained something, and the name that each sweep has in the target."""

    copied: list[str] = field(default_factory=list)
    sweeps: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def merge(source: Store, target: Store) -> Merge:
    """The source is only read. Where both have a result, the target's stands."""
    if source.root.resolve() == target.root.resolve():
        raise InputError(f"{source.root} cannot be merged into itself.")
    target.create()
    done = Merge()
    for name in source.sweep_names():  # first, so that no run is ever there without the sweep that wants it
        try:
            done.sweeps[name] = _copy_sweep(source, target, name)
        except InputError as error:
            done.warnings.append(f"The sweep {name} was left out, though not its runs: {error}")
    plugins = source.backend.list(PLUGIN_VERSIONS)
    for theirs in (*map(source.trunk, source.trunk_ids()), *map(source.run, source.run_ids())):
        ours = StoredRun(target, theirs.key)
        if not (missing := list(_missing(theirs, ours))):
            continue
        with leased(ours) as attempt:
            if attempt is None:
                done.warnings.append(f"{ours.id} is running in {target.root}, and was left out. Merge again later.")
                continue
            for plugin in plugins:
                if versions := theirs.plugin_versions(plugin):
                    ours.save_plugin_versions(plugin, versions | ours.plugin_versions(plugin))
            for key, place in missing:
                shutil.copytree(files := source.backend.fetch(key), attempt.outputs)
                target.backend.put_if_absent(place, attempt.outputs)
                if source.in_bucket:
                    shutil.rmtree(files)
        ours.clean_up(up_to=-1)
        done.copied.append(ours.id)
    return replace(done, warnings=[*done.warnings, *source.warnings])


def _missing(theirs: StoredRun, ours: StoredRun) -> Iterator[tuple[str, str]]:
    """The key of each folder that the target lacks, and the key that it gets there."""
    kept = set(ours.forks())
    yield from ((theirs.fork_key(step),) * 2 for step in theirs.forks() if step not in kept)
    first, own = theirs.result(), ours.result()
    if not first and not own and not theirs.live_attempt():
        for step, folder in theirs.checkpoints()[-1:]:
            if step not in kept:
                yield theirs.store.key_of(folder), ours.fork_key(step)
    if first and not own:
        yield (theirs.result_key(),) * 2
    elif first and own and first.outcome.status == own.outcome.status == "done":
        adds_weights = theirs.weight_keys() and not ours.weight_keys() and first.outcome.scores == own.outcome.scores
        if (first.score_key != own.score_key or adds_weights) and first.score_key not in ours.score_keys():
            yield theirs.result_key(), ours.result_key(first.score_key)
    known = {*ours.score_keys(), *([own.score_key, first.score_key] if own and first else [])}
    yield from ((theirs.result_key(key),) * 2 for key in theirs.score_keys() if key not in known)


def _copy_sweep(source: Store, target: Store, name: str) -> str:
    """Under its own name, or the first like it that no other sweep has."""
    theirs = source.sweep(name)
    plan = theirs.plan()
    for free in itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2))):
        if not (ours := target.sweep(free)).exists():
            break
        with suppress(InputError):
            other = ours.plan()
            if {run.key for run in plan.runs} <= {run.key for run in other.runs} and (
                other.execution.keep == plan.execution.keep
            ):
                if added := theirs.evaluations():
                    ours.add_evaluations(added)
                return free
    theirs.copy_files_to(ours)
    ours.save_plan(replace(plan, name=free))
    return free
