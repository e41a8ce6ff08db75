"""Putting a corpus together: sources, split, cap, validation sets, and the facts about them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from cs_scaling.config.base import digest
from cs_scaling.config.data import DataSource, Mixture, TokenFiles, TrainedBPE, ValidationSet
from cs_scaling.data.bpe import shortfall
from cs_scaling.data.byte_counts import BYTE_COUNTS_VERSION, ByteCounts
from cs_scaling.data.cache import Cache, NotPrepared, Progress
from cs_scaling.data.corpus import Corpus, CorpusFacts, Part
from cs_scaling.data.order import ORDER_VERSION, shares_of
from cs_scaling.data.overlap import OVERLAP_VERSION, measure_overlap, passage_length
from cs_scaling.data.paths import MissingFiles, matches
from cs_scaling.data.scans import Scans
from cs_scaling.data.sources import (
    Source,
    named_vocabulary,
    open_source,
    open_validation,
    shared_vocabulary,
    sources_of,
)
from cs_scaling.data.split import cap, hold_out
from cs_scaling.data.stream import FileArray, Reader, Stream
from cs_scaling.data.vocabulary import KNOWN_SIZES, Vocabulary, hub_name
from cs_scaling.errors import InputError, did_you_mean
from cs_scaling.io.files import typed_path

_OVERLAP_WORTH_A_WARNING = 0.05
_HELD_OUT_WORTH_A_WARNING = 0.2
_MOST_UNKNOWN_TOKENS = 0.001

_Sets = Mapping[str, Sequence[Part]]


def open_corpus(config: DataSource, cache: Path, progress: Progress | None = None) -> Corpus:
    """Open the data, first preparing under `cache` whatever is missing. Several processes may share the folder.

    `progress` is told what is being done and the fraction of it that is finished.
    """
    if missing := _missing_paths(config):  # before hours are spent on the files that are there
        raise InputError("\n".join(missing))
    folder, scans, measured = Cache(typed_path(cache).absolute(), progress), Scans(), None
    try:
        opening = _Opening(config, replace(folder, scans=scans))
        validation = opening.validation()
    except Exception:
        scans.finish()  # tokens that were not checked yet may be the cause
        raise
    if scans.waiting:  # the split needs no hashes, so new files are hashed as they are searched, and then opened anew
        measured = opening.measure_overlap(validation, scans.read)
        scans.finish()
        opening = _Opening(config, folder)
        validation = opening.validation()
    facts = opening.facts(validation, opening.overlap(validation, measured))
    return Corpus(facts, opening.vocabulary, opening.train, validation)


def peek_corpus(config: DataSource, cache: Path) -> CorpusFacts:
    """What is known of the data without writing or tokenizing anything. The data need not be present."""
    dry_run = Cache(typed_path(cache).absolute(), dry_run=True)
    try:
        opening = _Opening(config, dry_run)
    except (NotPrepared, MissingFiles) as obstacle:
        missing = [str(obstacle)] if isinstance(obstacle, MissingFiles) else []
        size = _stated_vocab_size(sources_of(config), dry_run, obstacle)
        return CorpusFacts(size, warnings=tuple(dict.fromkeys(missing + _missing_paths(config))))
    validation: _Sets = {}
    overlap = {}
    with suppress(NotPrepared, MissingFiles):
        validation = opening.validation()
        overlap = opening.overlap(validation)
    opening.warnings += _missing_paths(config)
    return opening.facts(validation, overlap)


def _stated_vocab_size(sources: Sequence[Source], cache: Cache, obstacle: Exception) -> int:
    for config in (source.config for source in sources):
        if isinstance(config, TokenFiles) and config.vocab_size is not None:
            return config.vocab_size
        if isinstance(config.tokenizer, TrainedBPE):
            return config.tokenizer.vocab_size
        if config.tokenizer is not None:
            with suppress(MissingFiles):
                try:
                    return named_vocabulary(config.tokenizer, cache).size
                except NotPrepared:
                    return KNOWN_SIZES[hub_name(config.tokenizer)]
    if isinstance(obstacle, NotPrepared):
        return shared_vocabulary(sources, cache).size
    raise InputError(f"{obstacle} Without it the vocabulary is unknown; token files can state their vocab_size.")


def _missing_paths(config: DataSource) -> list[str]:
    problems = []
    for each in [config, *(source.data for source in getattr(config, "sources", ()))]:
        for pattern in [*getattr(each, "path", ()), *(path for one in each.validation for path in one.path or ())]:
            try:
                matches(pattern)
            except MissingFiles as error:
                problems.append(str(error))
    return problems


class _Opening:
    """The training side is opened at once and the validation side on request, so that a dry run may know only one."""

    def __init__(self, config: DataSource, cache: Cache) -> None:
        self.config, self.cache, self.sources = config, cache, sources_of(config)
        self.vocabulary: Vocabulary = shared_vocabulary(self.sources, cache)
        self.warnings = shortfall(self.vocabulary) if isinstance(self.sources[0].config.tokenizer, TrainedBPE) else []
        self.held_out: dict[str, Part] = {}
        streams = [(source, self._split(source)) for source in self.sources]
        self.source_tokens = tuple(min(len(stream), of.config.unique_tokens or len(stream)) for of, stream in streams)
        self.train = [self._training_part(source, stream) for source, stream in streams if source.weight]

    def _split(self, source: Source) -> Stream:
        """Hold out a source's validation set, if it has none of its own, and give the rest."""
        stream, warnings = open_source(source, self.vocabulary, self.cache)
        self.warnings += warnings
        if source.holds_out:
            split = hold_out(stream)
            stream, self.held_out[source.name] = split.train, Part(split.held_out, source.label)
            if not split.by_document:
                unused_index = any(shard.token_ends and not shard.text_ends for shard in stream.shards)
                self.warnings.append(
                    f"{source.label}: no whole documents could be held out, so its last {len(split.held_out):,} "
                    "tokens serve for validation. Give `validation` to choose others."
                    + " Or leave .bin off the path, to split by its .idx."
                    * unused_index
                )
            elif (share := len(split.held_out) / (len(split.held_out) + len(stream))) > _HELD_OUT_WORTH_A_WARNING:
                self.warnings.append(
                    f"{source.label}: has so few documents that holding out one takes {share:.0%} of it from "
                    "training. Split it into more documents, or give `validation`."
                )
        return stream

    def _training_part(self, source: Source, stream: Stream) -> Part:
        caps = [source.config.unique_tokens]
        if isinstance(self.config, Mixture) and self.config.unique_tokens is not None:
            caps.append(max(1, round(self.config.unique_tokens * source.weight)))
        if limit := min(filter(None, caps), default=None):
            if limit > len(stream):
                self.warnings.append(
                    f"{source.label}: unique_tokens allows {limit:,} tokens, but there are only {len(stream):,}."
                )
            stream = cap(stream, limit)
        if len(stream) == 0:
            raise InputError(f"{source.label}: too short to split into training and validation. Give more data.")
        return Part(stream, source.label, source.weight)

    def validation(self) -> _Sets:
        if not isinstance(self.config, Mixture):
            return {name: [part] for name, part in self._sets_of(self.sources[0]).items()}
        own = [self._sets_of(source) for source in self.sources]
        sets: dict[str, Sequence[Part]] = {}
        by_weight = [] if self.config.validation_weights else [ValidationSet(name="mixture")]
        for each in self.config.validation or by_weight:
            if each.path is None:
                firsts = (next(iter(parts.values())) for parts, of in zip(own, self.sources, strict=True) if of.weight)
                sets[each.name] = [replace(part, weight=of.weight) for part, of in zip(firsts, self.train, strict=True)]
            else:
                sets[each.name] = [self._given(each.path, self.sources)]
        for source, parts in zip(self.sources, own, strict=True):
            for name, part in parts.items():
                full_name = source.name if len(parts) == 1 else f"{source.name}_{name}"
                if full_name in sets:
                    raise InputError(f"Two validation sets of the mixture are named {full_name!r}; rename one.")
                sets[full_name] = [part]
        for name, _ in self.config.validation_weights:
            if name not in sets:
                raise InputError(f"validation_weights: there is no validation set {name!r}. {did_you_mean(name, sets)}")
        return sets

    def _sets_of(self, source: Source) -> dict[str, Part]:
        default = [ValidationSet(name="validation")] if source.holds_out else []
        return {
            each.name: self.held_out[source.name] if each.path is None else self._given(each.path, [source])
            for each in source.config.validation or default
        }

    def _given(self, patterns: Sequence[str], sources: Sequence[Source]) -> Part:
        stream, warnings = open_validation(patterns, sources, self.vocabulary, self.cache)
        self.warnings += warnings
        return Part(stream, ", ".join(patterns))

    def measure_overlap(self, validation: _Sets, read: Reader = FileArray.read) -> list[float]:
        """For each part of each set."""
        self.cache.allow_preparing()
        streams = {stream.fingerprint: stream for stream in _streams(validation)}
        train, length = [part.stream for part in self.train], passage_length(self.vocabulary.size)
        report = partial(self.cache.report, "Measuring overlap")
        fractions = dict(zip(streams, measure_overlap(train, [*streams.values()], length, report, read), strict=True))
        return [fractions[stream.fingerprint] for stream in _streams(validation)]

    def overlap(self, validation: _Sets, measured: list[float] | None = None) -> dict[str, float]:
        names = [stream.fingerprint for stream in _streams(validation)]
        train, distinct = [part.stream.fingerprint for part in self.train], list(dict.fromkeys(names))

        def measure() -> list[float]:
            return list(dict(zip(names, measured or self.measure_overlap(validation), strict=True)).values())

        key = (OVERLAP_VERSION, passage_length(self.vocabulary.size), train, distinct)
        fractions = dict(zip(distinct, self.cache.remember("overlap", key, measure), strict=True))
        return {
            name: sum(part.weight * fractions[part.stream.fingerprint] for part in parts)
            for name, parts in validation.items()
        }

    def facts(self, validation: _Sets, overlap: Mapping[str, float]) -> CorpusFacts:
        leaks = [
            f"The validation set {name!r} overlaps the training data: {fraction:.0%} of it is found there, so its loss "
            "will look too good. Remove duplicates, and keep validation files out of the training path."
            for name, fraction in overlap.items()
            if fraction >= _OVERLAP_WORTH_A_WARNING
        ]
        sets = [(name, _identity(parts)) for name, parts in validation.items()]
        unspelt, recounted = self._byte_faults(validation)
        blanks = [
            f"{share:.1%} of the validation set {name!r} is the tokenizer's unknown token, which hides the text that "
            "it stands for, so bits_per_byte is left blank. Use a byte-level tokenizer, or one with byte fallback."
            for name, share in unspelt.items()
        ]
        # Only sets whose bits per byte depend on it take the version, so that other runs are not scored again.
        counting = [(BYTE_COUNTS_VERSION, list(unspelt))] if unspelt or recounted else []
        weights = sorted(getattr(self.config, "validation_weights", ()))
        blend = tuple((name, weight / sum(each for _, each in weights)) for name, weight in weights if weight)
        spellings = self.cache.remember("spellings", self.vocabulary.fingerprint, self.vocabulary.hash_spellings)
        return CorpusFacts(
            vocab_size=self.vocabulary.size,
            train_fingerprint=digest(ORDER_VERSION, self.vocabulary.size, _identity(self.train)),
            validation_fingerprint=digest(ORDER_VERSION, spellings, sets, *counting, *blend) if sets else None,
            vocabulary_fingerprint=spellings,
            train_tokens=sum(len(part.stream) for part in self.train),
            warnings=tuple(dict.fromkeys(self.warnings + leaks + blanks)),
            epoch_tokens=min(len(part.stream) / part.weight for part in self.train),
            overlap=tuple(overlap.items()),
            end_of_text=self.vocabulary.end_of_text,
            train_indexes=_index_hashes(self.train),
            validation_indexes=_index_hashes(part for parts in validation.values() for part in parts),
            unspelt_sets=tuple(unspelt),
            blend=blend,
            source_tokens=self.source_tokens,
        )

    @cached_property
    def _byte_counts(self) -> ByteCounts | None:
        return ByteCounts.of(self.vocabulary)

    def _byte_faults(self, validation: _Sets) -> tuple[dict[str, float], bool]:
        """The sets with too large a share of unknown tokens, and whether any token counts otherwise than it spells."""

        def examine(stream: Stream) -> list[float]:
            counts = self._byte_counts
            return [0, 0] if counts is None else [counts.unknown_share(stream), counts.differ_from_spellings(stream)]

        unknown, recounted = dict.fromkeys(validation, 0.0), False
        for name, parts in validation.items():
            for part in parts:
                key = (BYTE_COUNTS_VERSION, self.vocabulary.fingerprint, part.stream.fingerprint)
                share, differs = self.cache.remember("byte_counts", key, partial(examine, part.stream))
                unknown[name] += part.weight * share
                recounted |= bool(differs)
        return {name: share for name, share in unknown.items() if share >= _MOST_UNKNOWN_TOKENS}, recounted


def _streams(validation: _Sets) -> list[Stream]:
    return [part.stream for parts in validation.values() for part in parts]


def _index_hashes(parts: Iterable[Part]) -> tuple[str, ...]:
    return tuple(each for part in parts for each in part.stream.index_hashes)


def _identity(parts: Sequence[Part]) -> object:
    return [part.stream.fingerprint for part in parts], shares_of([part.weight for part in parts])
