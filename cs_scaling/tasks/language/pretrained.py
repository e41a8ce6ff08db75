"""A language run that starts from the safetensors of a Hugging Face folder."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from cs_scaling.config.base import digest
from cs_scaling.config.training import TrainingConfig
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.data.cache import Cache, NotPrepared, hash_files
from cs_scaling.data.vocabulary import load_vocabulary
from cs_scaling.errors import InputError
from cs_scaling.io.files import read_text, stamp
from cs_scaling.io.json_records import parse_json
from cs_scaling.runner import Columns
from cs_scaling.tasks.language.hugging_face import family_of
from cs_scaling.tasks.language.tensor_names import tensor_names
from cs_scaling.train.task import TaskSpec

INDEX = "model.safetensors.index.json"
_MAX_INDEX_BYTES = 100_000_000
_FLOATS = ("F64", "F32", "F16", "BF16")
_MUST_MATCH = (
    *("hidden_size", "num_hidden_layers", "heads", "key_value_heads", "head_dim", "experts"),
    *("width_multiple", "depth_multiple"),  # an export has these in its weights already
)
_MAY_DIFFER = ("rope_theta", "rope_scaling", "rms_norm_eps", "sliding_window", "attention_scale", "logit_cap")


def weight_files(folder: Path) -> list[Path]:
    """The shards that the folder's index names, or its one file."""
    if not (folder / INDEX).is_file():
        if not (single := folder / "model.safetensors").is_file():
            raise InputError(
                f"init_from: {folder} has neither model.safetensors nor {INDEX}. Weights in .bin or .pt are pickles, "
                "which are never loaded; save the model again with transformers' save_pretrained."
            )
        return [single]
    index = parse_json(read_text(folder / INDEX, _MAX_INDEX_BYTES), folder / INDEX)
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise InputError(f"init_from: {folder / INDEX} has no weight_map. Download it again.")
    files = sorted({folder / Path(str(name)).name for name in index["weight_map"].values()})
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(
            f"init_from: {folder} lacks {len(missing)} of its shards, such as {missing[0]}. Download them."
        )
    return files


@dataclass(frozen=True, eq=False)
class StoredWeights:
    """A `ReadWeights` that reads no more of the files than it is asked for."""

    names: Mapping[str, np.ndarray]
    files: Mapping[str, Path]
    """The file that holds each tensor."""

    def __call__(self, path: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
        names, ranges = self.names[path], [range(size)[part] for size, part in zip(shape, index, strict=True)]
        outer, inner = ranges[: names.ndim], ranges[names.ndim :]
        found = np.zeros(tuple(map(len, ranges)), np.float32)
        with ExitStack() as stack:
            opened = {file: stack.enter_context(_opened(file)) for file in {self.files[name] for name in names.flat}}
            for place, numbers in zip(np.ndindex(*map(len, outer)), product(*outer), strict=True):
                tensor = opened[self.files[name := names[numbers]]].get_slice(name)
                is_turned = path.startswith("blocks/")
                wanted = zip(inner[::-1] if is_turned else inner, tensor.get_shape(), strict=True)
                parts = tuple(slice(each.start, min(each.stop, size)) for each, size in wanted)
                if parts[0].start < parts[0].stop:  # or else these rows only pad the vocabulary
                    array = tensor[parts].T if is_turned else tensor[parts]
                    found[place][: len(array)] = array
        return found


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "numpy") as opened:
            yield opened
    except SafetensorError as error:
        raise InputError(f"init_from: {file} is damaged or cut short ({error}). Download it again.") from None


def from_pretrained(config: TrainingConfig, spec: TaskSpec, vocab_size: int, cache: Cache) -> TaskSpec:
    """`spec`, which is that of a fresh run, for the run that starts from the folder's weights."""
    assert config.init_from and config.init_from.pretrained
    folder = config.init_from.pretrained
    if config.init_from.step:
        raise ValueError(f"init_from: {folder} holds final weights, and no checkpoints; remove init_from.step")
    if spec.copies:
        raise ValueError("init_from: a continued run cannot tie its embedding again; remove stages.untie_stage")
    theirs = TransformerConfig.model_validate({"config": folder})
    _check_fits(config.model, theirs, vocab_size, folder)
    files = weight_files(folder)
    names = tensor_names(theirs, family_of(theirs), theirs.tie_word_embeddings)
    weights = StoredWeights(names, _locate(names, files, theirs, folder))
    stamps = [stamp(file) for file in files]
    try:
        parent = digest(hash_files(files, stamps, cache))
    except NotPrepared:  # a dry run does not wait for gigabytes
        parent = digest(stamps)
    position = -(-config.init_from.skip_tokens // config.row_tokens) * config.row_tokens
    columns: Columns = {"parent": parent, "data_position": position}
    changes = (
        f"The model's {name} is {ours}, and that of {folder} is {its}, so the run starts from another function."
        for name in _MAY_DIFFER
        if (ours := getattr(config.model, name)) != (its := getattr(theirs, name))
    )
    return replace(
        spec,
        meaning=digest(spec.meaning, parent, position),
        columns=spec.columns | columns | {"tokens_total": config.total_tokens, "flops_total": spec.flops},
        warnings=(*spec.warnings, *changes, *_check_tokenizer(folder, spec.inputs.get("tokenizer"), cache)),
        read_weights=weights,
        first_token=position,
    )


def _check_fits(model: Any, theirs: TransformerConfig, vocab_size: int, folder: Path) -> None:
    if type(model) is not TransformerConfig:
        raise ValueError(f"init_from: the weights in {folder} fit only a model of kind transformer")
    names = (*_MUST_MATCH, "expert_size" if theirs.experts > 1 else "mlp_size")
    differences = [(name, getattr(model, name), getattr(theirs, name)) for name in names]
    differences.append(("vocab_size", model.table_rows(vocab_size), theirs.table_rows(vocab_size)))
    ours, their_paths = model.param_infos().keys(), theirs.param_infos().keys()
    differences += [(path, path in ours, path in their_paths) for path in sorted(ours ^ their_paths)]
    for name, value, wanted in differences:
        if value != wanted:
            raise ValueError(
                f"init_from: the model's {name} is {value}, and that of {folder} is {wanted}. Remove `model`, which "
                "is then the folder's own"
            )


def _locate(
    names: Mapping[str, np.ndarray], files: list[Path], model: TransformerConfig, folder: Path
) -> dict[str, Path]:
    """Each tensor's file, once the tensors are known to be those that config.json describes."""
    from cs_scaling.config.tracing import flat_module

    found: dict[str, tuple[Path, tuple[int, ...], str]] = {}
    for file in files:
        with _opened(file) as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 - it is no dict
            found |= {name: (file, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
    shapes = flat_module(model).shapes
    for path, each in names.items():
        wanted = shapes[path][each.ndim :][::-1]
        if path in ("head", "embedding"):
            wanted = (model.vocab_size or 0, model.hidden_size)
        for name in each.flat:
            if name not in found or found[name][1] != wanted:
                has = f"has it shaped {found[name][1]}" if name in found else "lacks it"
                raise InputError(f"init_from: its config.json calls for {name} shaped {wanted}, and {folder} {has}")
            if found[name][2] not in _FLOATS:
                raise InputError(
                    f"init_from: {name} in {folder} is {found[name][2]}; give weights that are not quantized"
                )
    used = {name for each in names.values() for name in each.flat} | {"lm_head.weight"}
    if spare := [name for name in found if name not in used and not name.endswith("inv_freq")]:
        raise InputError(f"init_from: {folder} has {spare[0]}, for which its config.json has no place")
    return {name: file for name, (file, _, _) in found.items()}


def _check_tokenizer(folder: Path, ours: str | None, cache: Cache) -> Iterator[str]:
    if not (folder / "tokenizer.json").is_file():
        yield f"{folder} has no tokenizer.json. Check that the data has the tokenizer that the model was trained with."
        return
    theirs = load_vocabulary(str(folder), cache)
    if ours and ours != cache.remember("spellings", theirs.fingerprint, theirs.hash_spellings):
        raise ValueError(f"init_from: the model has another tokenizer than the data. Set data.tokenizer to {folder}")
