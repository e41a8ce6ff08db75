"""Where a language model's tokens come from.

A run's id takes the data's fingerprint (`cs_scaling.data.CorpusFacts`), never these configs, since they hold paths.
"""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from cs_scaling.config.base import Config, Count, Location, NonNegative, Text, Whole, later
from cs_scaling.config.kinds import Kinds
from cs_scaling.io.files import is_url, typed_path

CHEAP_EPOCHS = 4
"""Muennighoff et al. 2023 found up to about this many epochs nearly as good as fresh data."""
BYTES = "bytes"
HELD_OUT = "held_out"
MAX_VOCAB_SIZE = 2**24
MAX_SOURCES = 1000


class TrainedBPE(Config):
    """A byte-level BPE tokenizer, trained on the corpus's training documents."""

    kind: Literal["bpe"] = "bpe"
    vocab_size: Annotated[Count, Field(ge=257, le=2**20)] = 4096
    """Counts the 256 bytes and the end-of-text token."""
    equal_shares: bool = later(False)
    """Whether it learns from a mixture's sources alike, and not by weight, so that all their mixtures have one BPE."""


def _read_tokenizer(value: object, info: ValidationInfo) -> object:
    if isinstance(value, TrainedBPE):
        return value
    if isinstance(value, Mapping):
        return TrainedBPE.model_validate(value)
    if not isinstance(value, str | Path) or not value:
        raise ValueError(
            f"expected bytes, a Hugging Face name, a tokenizer.json or {{kind: bpe, vocab_size: 4096}}, found {value!r}"
        )
    if value == "bpe":
        return TrainedBPE()
    name, folder = str(value), (info.context or {}).get("folder")
    if folder is None or name == BYTES or is_url(name):
        return name
    local = folder / typed_path(name)
    is_there = any(map(os.path.isfile, (local, local / "tokenizer.json", local / "store.json")))
    return str(local) if is_there or name.endswith(".json") or name.startswith((".", "~")) else name


def _read_paths(value: object) -> object:
    paths = value if isinstance(value, list | tuple) else (value,)
    if not paths:
        raise ValueError("expected at least one file, folder or glob")
    return paths


TokenizerConfig = Annotated[str | TrainedBPE, BeforeValidator(_read_tokenizer)]
Paths = Annotated[tuple[Location, ...], BeforeValidator(_read_paths, json_schema_input_type=str | list[str])]


class ValidationSet(Config):
    """Data on which a loss is measured."""

    name: Text
    path: Paths | None = None
    """Without it, the set is the documents held out from the training data."""


def _read_validation(value: object) -> object:
    if value is None or value in ((), [], {}):
        return ()
    if isinstance(value, list | tuple) and all(isinstance(item, Mapping | ValidationSet) for item in value):
        return value
    if not isinstance(value, Mapping):
        value = {"validation": value}
    elif set(value) == {"name", "path"}:
        return (value,)
    for name, path in value.items():
        if path is None:
            raise ValueError(f"the set {name!r} needs a path, or the word {HELD_OUT}")
    return [{"name": name, "path": None if path == HELD_OUT else path} for name, path in value.items()]


_WrittenValidation = str | list[str] | dict[str, str | list[str]] | list[ValidationSet] | None
Validation = Annotated[
    tuple[ValidationSet, ...], BeforeValidator(_read_validation, json_schema_input_type=_WrittenValidation)
]


def _require_distinct(names: list[str]) -> None:
    for name, uses in Counter(names).items():
        if uses > 1:
            raise ValueError(f"the name {name!r} is used twice; give each its own")


class DataSource(Config):
    """What every kind of data takes."""

    validation: Validation = ()
    """A path, or a mapping from names to paths, whose first is the headline loss. Without it, some documents are
    held out; `held_out` in place of a path keeps them as one set among others."""
    unique_tokens: Count | None = None
    """Train on only this many different tokens, repeated as needed. A smaller cap picks a subset of a larger one."""

    @field_validator("validation")
    @classmethod
    def _sets_have_their_own_names(cls, sets: tuple[ValidationSet, ...]) -> tuple[ValidationSet, ...]:
        _require_distinct([each.name for each in sets])
        return sets


data_kinds = Kinds(DataSource, default="python_source")
DataConfig = Annotated[DataSource, data_kinds]


@data_kinds.register
class PythonSource(DataSource):
    """The source of the running Python's standard library, without its tests: about 10 MB, and no download."""

    kind: Literal["python_source"] = "python_source"
    tokenizer: TokenizerConfig = BYTES
    """`bytes`, a Hugging Face name or tokenizer.json, or `{kind: bpe, vocab_size: N}`."""


@data_kinds.register
class TextFiles(DataSource):
    """Plain text (a document a file), JSON (a document an object) or Parquet (a document a row)."""

    kind: Literal["text"] = "text"
    path: Paths
    """A file, a folder, a glob, or a list of them. Files may be compressed with gzip, zstd, bzip2 or xz."""
    tokenizer: TokenizerConfig = BYTES
    """`bytes`, a Hugging Face name or tokenizer.json, or `{kind: bpe, vocab_size: N}`."""
    text_field: Text = "text"
    """The key or column that holds the text, in JSON and Parquet."""


@data_kinds.register
class TokenFiles(DataSource):
    """Tokens, read in place: nanoGPT's or Megatron's .bin, llm.c's shards, .npy, or a folder that `prepare` wrote."""

    kind: Literal["tokens"] = "tokens"
    path: Paths
    """A file, a folder, a glob, or a list of them."""
    tokenizer: TokenizerConfig | None = None
    """The tokenizer that made the files. A folder written by `prepare` brings its own."""
    vocab_size: Annotated[Count, Field(le=MAX_VOCAB_SIZE)] | None = None
    """In place of the tokenizer; or with it, to make the vocabulary larger."""
    end_of_text: Whole | None = None
    """The token that separates documents, if it is not the tokenizer's."""
    dtype: Literal["uint8", "uint16", "uint32", "int64"] | None = None
    """Of files with no header or index. By default uint16, or uint32 where the vocabulary needs it."""

    @model_validator(mode="after")
    def _describes_existing_tokens(self) -> Self:
        if isinstance(self.tokenizer, TrainedBPE):
            raise ValueError("a BPE is trained on text; for token files, name the tokenizer that made them")
        if self.end_of_text is not None and self.vocab_size is not None and self.end_of_text >= self.vocab_size:
            raise ValueError(f"end_of_text {self.end_of_text} must be less than vocab_size {self.vocab_size}")
        return self


class WeightedSource(Config):
    """One part of a mixture. The fields of `data` may also stand beside `weight`."""

    data: DataConfig
    weight: NonNegative = 1.0
    """Its share of the training tokens, relative to the other weights. At 0 the source is only validated on."""
    name: Text | None = None
    """Names its validation loss; by default source_1, source_2 and so on."""

    @model_validator(mode="before")
    @classmethod
    def _gather_data(cls, value: object) -> object:
        if not isinstance(value, Mapping) or "data" in value:
            return value
        own = {key: item for key, item in value.items() if key in cls.model_fields}
        return own | {"data": {key: item for key, item in value.items() if key not in own}}


def _as_pairs(value: object) -> object:
    return list(value.items()) if isinstance(value, Mapping) else value or ()


ValidationWeights = Annotated[
    tuple[tuple[Text, NonNegative], ...],
    BeforeValidator(_as_pairs, json_schema_input_type=dict[str, float] | list[tuple[str, float]]),
]


@data_kinds.register
class Mixture(DataSource):
    """Several sources with one vocabulary, drawn from in fixed proportions. `unique_tokens` is shared out by weight."""

    kind: Literal["mixture"] = "mixture"
    sources: tuple[WeightedSource, ...]
    tokenizer: TokenizerConfig | None = None
    """For every source that names none, or bytes. A BPE is trained on all of them, by weight."""
    validation_weights: ValidationWeights = later(())
    """By the names of validation sets. The headline loss is then their weighted mean, whatever is trained on."""

    @property
    def names(self) -> list[str]:
        """Each source's name."""
        return [source.name or f"source_{number}" for number, source in enumerate(self.sources, start=1)]

    def with_weights(self, weights: Mapping[str, float]) -> Self:
        """By the sources' names."""
        named = zip(self.names, self.sources, strict=True)
        return self.replace(sources=[source.replace(weight=weights[name]) for name, source in named])

    @model_validator(mode="after")
    def _sources_can_be_mixed(self) -> Self:
        if not 1 <= len(self.sources) <= MAX_SOURCES:
            raise ValueError(f"a mixture takes from 1 to {MAX_SOURCES} sources, found {len(self.sources)}")
        _require_distinct([*self.names, "mixture"])
        if any(isinstance(source.data, Mixture) for source in self.sources):
            raise ValueError("a mixture cannot hold a mixture; list all the sources in one, with their overall weights")
        if self.validation_weights and not any(weight for _, weight in self.validation_weights):
            raise ValueError("every one of the validation_weights is 0; raise at least one")
        weights = [source.weight for source in self.sources if source.weight]
        if not weights:
            raise ValueError("every weight is 0, which leaves nothing to train on; raise at least one")
        if min(weights) / max(weights) < 1e-6:
            raise ValueError("one weight is under a millionth of another; set it to 0, or raise it")
        return self
