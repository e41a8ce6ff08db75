"""A finished run as a Hugging Face model folder."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from cs_scaling.config.data import BYTES
from cs_scaling.config.devices import Hardware
from cs_scaling.config.execution import ExecutionConfig
from cs_scaling.config.init_from import RUN_ID
from cs_scaling.config.training import TrainingConfig
from cs_scaling.data.cache import Cache, NotPrepared
from cs_scaling.data.paths import MissingFiles
from cs_scaling.data.sources import shared_vocabulary, sources_of
from cs_scaling.data.vocabulary import Vocabulary
from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.io.files import GivenPath, reachable, scratch_beside, typed_path, write_atomically
from cs_scaling.runner import Columns, RunContext
from cs_scaling.store import DEFAULT_ROOT, Store, sweep_status
from cs_scaling.store.locate import is_sweep_folder, root_of_run, run_named
from cs_scaling.store.parents import Parent, find_parent
from cs_scaling.tasks.language import hugging_face
from cs_scaling.tasks.language.runner import LanguageRunner

FORMAT = 1


@dataclass(frozen=True)
class ExportedRun:
    """What `export_run` wrote. `architecture` is the name of its class in `transformers`."""

    run_id: str
    folder: Path
    architecture: str
    warnings: tuple[str, ...]


def export_run(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    runs: str | os.PathLike[str] = DEFAULT_ROOT,
    step: int | None = None,
) -> ExportedRun:
    """Write a run's final weights, config and tokenizer into the new folder `out`, by default named for the run.

    `run` is a run's id or the start of one, found under `runs`; or a run's folder; or a sweep's folder, which stands
    for its run with the lowest loss. With `step`, the weights are those of the checkpoint that was kept there.
    """
    store, run_id = _find(str(run), runs)
    folder = typed_path(out or run_id)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and is left as it is. Give --out a new or an empty folder.")
    scores = _final_scores(store, run_id) if step is None else {}
    config = _exportable(source := find_parent(run_id, step, store))
    vocabulary, warnings = _vocabulary(store, run_id, _known_configs(store, run_id, config))
    settings = hugging_face.model_config(config, vocabulary.size, vocabulary.end_of_text)
    origin = {"format": FORMAT, "run_id": run_id, "scores": scores} | ({"step": step} if step else {})
    with_paths = ("data", "init_from", "benchmarks")
    origin["config"] = {name: value for name, value in source.config.items() if name not in with_paths}
    texts = {"config.json": json.dumps(settings, indent=2), "cs_scaling.json": json.dumps(origin, indent=2)}
    if definition := vocabulary.tokenizer_json():
        texts |= hugging_face.tokenizer_files(definition, vocabulary.end_of_text, config)
    else:
        warnings.append("The run's token files name no tokenizer, so the folder has none.")
    _write(folder, texts, hugging_face.tensors(config, _weights(source, settings["vocab_size"]), vocabulary.size))
    return ExportedRun(run_id, folder, settings["architectures"][0], tuple(warnings))


def _find(run: str, root: GivenPath) -> tuple[Store, str]:
    path = reachable(run)
    path = Path(os.path.realpath(path)) if isinstance(path, Path) else path
    if is_sweep_folder(path):
        store = Store(path.parent)
        return store, _best_of(store, path.name)
    if its_root := root_of_run(path):
        root, run = its_root, path.name
    store = Store(root)
    if run in store.sweep_names():
        return store, _best_of(store, run)
    known = sorted({*store.run_ids(), *_on_their_trunks(store, run)})
    if run and any(run_id.startswith(run) for run_id in known):
        return store, run_named(run, known, store)
    if not known:
        raise InputError(f"{root} holds no runs. Give --runs the folder that was the sweep's --out.")
    hint = (
        did_you_mean(run, [*store.sweep_names(), *(known if len(known) <= 10 else ())]) if store.sweep_names() else ""
    )
    raise InputError(f"{root} has no run {run!r}. Give a run_id from results.csv, or a sweep's folder. {hint}".strip())


def _on_their_trunks(store: Store, run: str) -> list[str]:
    """A run that is still on its trunk has nothing stored under its own id."""
    is_planned = RUN_ID.fullmatch(run) and any(store.sweep(name).may_have(run) for name in store.sweep_names())
    return [run] if is_planned else []


def _best_of(store: Store, sweep: str) -> str:
    plan = store.sweep(sweep).plan()
    _require_language(plan.task, f"The sweep {sweep}")
    losses = {
        each.run.info.run_id: float(each.result.outcome.scores["loss"] or 0)
        for each in sweep_status(plan.runs, store).runs
        if each.result and each.status == "done"
    }
    if not losses:
        raise InputError(f"The sweep {sweep} has no finished run yet. `cs-scaling status` shows where it stands.")
    return min(losses, key=losses.__getitem__)


def _require_language(task: str, what: str) -> None:
    if task != "language_model":
        raise InputError(f"{what} has task: {task}, and only a language_model can be exported.")


def _final_scores(store: Store, run_id: str) -> Columns:
    if (result := store.run(run_id).result()) is None:
        raise InputError(f"The run {run_id} has not finished. Run its sweep again, and then export it.")
    _require_language(result.task, f"The run {run_id}")
    if result.outcome.status != "done":
        raise InputError(f"The run {run_id} diverged, so it has no weights: {result.outcome.reason}.")
    return result.outcome.scores


def _exportable(source: Parent) -> TrainingConfig:
    _require_language(source.task, f"The run {(run_id := source.id)}")
    try:
        config = TrainingConfig.model_validate(source.config)
    except ValueError as error:
        raise InputError(
            f"The run {run_id} has a config that cannot be read here. If its grid file names plugins, give each "
            f"with --plugin. {error}"
        ) from error
    if found := hugging_face.obstacles(config):
        listed = "".join(f"\n  {obstacle}" for obstacle in found)
        raise InputError(f"The run {run_id} cannot be exported exactly. To export a run, train it without:{listed}")
    return config


def _known_configs(store: Store, run_id: str, config: TrainingConfig) -> Iterator[TrainingConfig]:
    """The run as it was trained, and then with each other place that the store's sweeps give for its data."""
    yield config
    trained_on = config.data.model_dump(mode="json")
    for sweep in store.sweep_names():
        with suppress(InputError):  # another sweep's torn plan is no obstacle
            for run in store.sweep(sweep).plan().runs:
                if run.info.run_id == run_id and run.config["data"] != trained_on:
                    yield config.replace(data=run.config["data"])


def _vocabulary(store: Store, run_id: str, configs: Iterable[TrainingConfig]) -> tuple[Vocabulary, list[str]]:
    """The run's vocabulary, from what is already prepared, with a warning if that may no longer be what it saw."""
    anywhere = RunContext(
        ExecutionConfig(), Hardware("cpu", "cpu", 1, 1e18), store.data, dry_run=True, store=str(store.root)
    )
    vocabulary, obstacle = None, ""
    for config in configs:
        try:
            vocabulary = shared_vocabulary(sources_of(config.data), Cache(store.data, dry_run=True))
        except (NotPrepared, MissingFiles) as error:
            obstacle = str(error)
            continue
        with suppress(ValueError):  # its parent may be gone
            if vocabulary.definition == BYTES or LanguageRunner(anywhere).describe(config).run_id == run_id:
                return vocabulary, []
    if vocabulary is None:
        raise InputError(
            f"The run {run_id}'s tokenizer cannot be found, since its data has moved or changed. Put the data back, "
            f"or give the grid its new path, and run the sweep again, which trains nothing. {obstacle}".strip()
        )
    return vocabulary, [
        "The run's data or tokenizer is missing, or has changed since it was trained. The folder has the tokenizer "
        "as it is now; check that it is still the right one."
    ]


def _weights(source: Parent, vocab_size: int) -> dict[str, np.ndarray]:
    run_id, store = source.id, source.stored.store
    if source.step is None and source.missing():
        raise InputError(
            f"The run {run_id}'s weights were not kept. Set execution.keep.weights: all, and train it in another --out."
        )
    from cs_scaling.models.transformer import VOCAB_MULTIPLE
    from cs_scaling.train.checkpoints import DamagedCheckpointError, load_weights

    folder = source.fetch()
    try:
        weights = load_weights(folder, of_a_state=source.step is not None)
    except InputError:
        raise
    except (DamagedCheckpointError, FileNotFoundError, ValueError, KeyError) as error:
        raise InputError(
            f"{store.place_of(folder)} is damaged: {error}. Remove {store.run(run_id).folder}, and run the sweep again."
        ) from error
    if not 0 <= len(weights["head"]) - vocab_size < VOCAB_MULTIPLE:
        raise InputError(f"The run {run_id} was not trained on {vocab_size:,} tokens. Put its own tokenizer back.")
    return weights


def _write(folder: Path, texts: dict[str, str], tensors: hugging_face.Tensors) -> None:
    """The folder appears whole, or not at all."""
    folder = folder.resolve()
    scratch = scratch_beside(folder)
    try:
        for name, text in texts.items():
            write_atomically(scratch / name, text)
        save_file(tensors, scratch / "model.safetensors", metadata={"format": "pt"})
        shutil.copymode(scratch / "config.json", scratch / "model.safetensors")  # the library leaves it private
        if not folder.exists():
            scratch.rename(folder)
        for file in scratch.glob("*"):  # into an empty folder, which may be where the user's shell is
            shutil.move(file, folder)
    except SafetensorError as error:
        raise OSError(f"{folder} could not be written: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
