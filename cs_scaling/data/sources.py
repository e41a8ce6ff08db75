"""From data configs to one vocabulary and streams of tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cs_scaling.config.data import BYTES, DataSource, Mixture, PythonSource, TextFiles, TokenFiles, TrainedBPE
from cs_scaling.data import checks, paths
from cs_scaling.data.bpe import trained_vocabulary
from cs_scaling.data.cache import Cache
from cs_scaling.data.split import hold_out
from cs_scaling.data.store import MANIFEST, read_store
from cs_scaling.data.stream import Shard, Stream
from cs_scaling.data.token_files import open_token_files, verify_store
from cs_scaling.data.vocabulary import BYTE_VOCABULARY, Vocabulary, load_vocabulary
from cs_scaling.data.writer import cached_store
from cs_scaling.errors import InputError
from cs_scaling.io.files import is_file, location


@dataclass(frozen=True)
class Source:
    """One source of a corpus, with the settings of the mixture around it applied."""

    config: PythonSource | TextFiles | TokenFiles
    name: str
    weight: float
    """The weights of a corpus add up to 1."""
    holds_out: bool

    @property
    def label(self) -> str:
        return "python_source" if isinstance(self.config, PythonSource) else ", ".join(self.config.path)


def sources_of(config: DataSource) -> list[Source]:
    if not isinstance(config, Mixture):
        return [Source(_known(config), "", 1.0, _holds_out(config))]
    heaviest = max(source.weight for source in config.sources)
    total = math.fsum(source.weight / heaviest for source in config.sources)
    sources = []
    for name, source in zip(config.names, config.sources, strict=True):
        data = _known(source.data)
        is_tokens = isinstance(data, TokenFiles)
        if config.tokenizer is not None and data.tokenizer == (None if is_tokens else BYTES):
            if is_tokens and isinstance(config.tokenizer, TrainedBPE):
                raise InputError(f"{name}: token files cannot share a BPE that is yet to be trained. Name their own.")
            data = data.replace(tokenizer=config.tokenizer)
        holds_out = _holds_out(data if data.validation else config)
        sources.append(Source(data, name, source.weight / heaviest / total, holds_out))
    return sources


def _known(config: DataSource) -> PythonSource | TextFiles | TokenFiles:
    if not isinstance(config, PythonSource | TextFiles | TokenFiles):
        raise InputError(f"{type(config).__name__} cannot be read. Subclass TextFiles or TokenFiles.")
    return config


def _holds_out(config: DataSource) -> bool:
    return not config.validation or any(each.path is None for each in config.validation)


def shared_vocabulary(sources: Sequence[Source], cache: Cache) -> Vocabulary:
    """The one vocabulary of all the sources."""
    if any(isinstance(source.config.tokenizer, TrainedBPE) for source in sources):
        bpe = sources[0].config.tokenizer
        if not isinstance(bpe, TrainedBPE) or any(source.config.tokenizer != bpe for source in sources):
            raise _disagreement(sources[0], next(each for each in sources if each.config.tokenizer != bpe))
        sources = [replace(source, weight=1 / len(sources)) for source in sources] if bpe.equal_shares else sources
        return _bpe_of(sources, bpe.vocab_size, cache)
    own = [(_own_vocabulary(source, cache), source) for source in sources]
    best, first = max(own, key=lambda pair: (pair[0].definition is not None, pair[0].end_of_text is not None))
    for vocabulary, source in own:
        if not _agrees(vocabulary, best):
            raise _disagreement(first, source)
    return best


def _agrees(vocabulary: Vocabulary, best: Vocabulary) -> bool:
    return (
        vocabulary.size == best.size
        and (vocabulary.definition is None or vocabulary.has_tokenizer_of(best))
        and vocabulary.end_of_text in (None, best.end_of_text)
    )


def _disagreement(one: Source, other: Source) -> InputError:
    return InputError(
        f"{one.label} and {other.label} have different tokenizers or vocabularies, so they cannot be mixed. "
        "Give the mixture one `tokenizer`."
    )


def named_vocabulary(name: str, cache: Cache) -> Vocabulary:
    """A tokenizer by name or path; a prepared folder stands for the one that made it."""
    folder = location(name)
    if name != BYTES and is_file(folder / MANIFEST):
        return read_store(folder).vocabulary()
    return load_vocabulary(name, cache)


def _own_vocabulary(source: Source, cache: Cache) -> Vocabulary:
    config = source.config
    if not isinstance(config, TokenFiles):
        return named_vocabulary(str(config.tokenizer), cache)
    if config.tokenizer is not None:
        vocabulary = named_vocabulary(str(config.tokenizer), cache)
    elif folders := [path for path in paths.token_paths(config.path) if path.is_dir()]:
        vocabulary = read_store(folders[0]).vocabulary()
    elif config.vocab_size is not None:
        vocabulary = Vocabulary(config.vocab_size)
    else:
        raise InputError(
            f"{source.label}: token files do not say what made them. Give tokenizer or vocab_size in a grid file, or "
            "--tokenizer or --vocab-size to plan."
        )
    size = config.vocab_size or vocabulary.size
    end_of_text = vocabulary.end_of_text if config.end_of_text is None else config.end_of_text
    if size < vocabulary.size:
        raise InputError(f"{source.label}: vocab_size {size:,} is less than the tokenizer's {vocabulary.size:,}.")
    if end_of_text is not None and end_of_text >= size:
        raise InputError(f"{source.label}: end_of_text {end_of_text} is outside the vocabulary of {size:,}.")
    return replace(vocabulary, size=size, end_of_text=end_of_text)


def _bpe_of(sources: Sequence[Source], size: int, cache: Cache) -> Vocabulary:
    """A BPE that has seen no held-out document, and no source of weight 0."""
    sources = [source for source in sources if source.weight]
    texts = [open_source(source, BYTE_VOCABULARY, cache)[0] for source in sources]
    texts = [hold_out(text).train if source.holds_out else text for source, text in zip(sources, texts, strict=True)]
    return trained_vocabulary(texts, [source.weight for source in sources], size, cache)


def open_source(source: Source, vocabulary: Vocabulary, cache: Cache) -> tuple[Stream, list[str]]:
    """All of a source's tokens, and warnings."""
    config = source.config
    if isinstance(config, PythonSource):
        return Stream.of([cached_store(paths.python_source_files(), "text", vocabulary, cache).shard]), []
    if isinstance(config, TextFiles):
        return _open_text(config.path, config.text_field, vocabulary, cache)
    stream, warnings = _open_tokens(config.path, config.dtype, vocabulary, cache)
    return stream, warnings + checks.missing_separator(stream, source.label)


def open_validation(
    patterns: Sequence[str], sources: Sequence[Source], vocabulary: Vocabulary, cache: Cache
) -> tuple[Stream, list[str]]:
    """A validation set may be text or tokens, whichever the training data is."""
    configs = [source.config for source in sources]
    dtype = next((config.dtype for config in configs if isinstance(config, TokenFiles)), None)
    if vocabulary.definition is None or _are_tokens(patterns, dtype):
        return _open_tokens(patterns, dtype, vocabulary, cache)
    text_field = next((config.text_field for config in configs if isinstance(config, TextFiles)), "text")
    return _open_text(patterns, text_field, vocabulary, cache)


def _are_tokens(patterns: Sequence[str], dtype: str | None) -> bool:
    try:
        found, _ = paths.without_indexes(paths.token_paths(patterns), patterns)
    except InputError:
        return False
    return all(
        path.is_dir()
        or path.suffix.lower() in paths.TOKEN_SUFFIXES
        or (dtype and path.suffix.lower() not in paths.TEXT_SUFFIXES)
        for path in found
    )


def _open_text(
    patterns: Sequence[str], text_field: str, vocabulary: Vocabulary, cache: Cache
) -> tuple[Stream, list[str]]:
    files, warnings = paths.text_files(patterns)
    store = cached_store(files, text_field, vocabulary, cache)
    warnings += store.manifest.warnings + checks.lost_text(store, vocabulary, ", ".join(patterns), cache)
    return Stream.of([store.shard]), warnings


def _open_tokens(
    patterns: Sequence[str], dtype: str | None, vocabulary: Vocabulary, cache: Cache
) -> tuple[Stream, list[str]]:
    named = paths.token_paths(patterns)
    found, warnings = paths.without_indexes(named, patterns)
    files = [path for path in found if not path.is_dir()]
    opened = open_token_files(files, set(named), vocabulary, dtype, cache)
    shards: dict[object, Shard] = dict(zip(files, opened, strict=True))
    if opened:
        stream = Stream.of(opened)
        warnings += checks.wrapped_ids(stream, vocabulary) + checks.padding(stream, ", ".join(patterns), vocabulary)
    for folder in (path for path in found if path.is_dir()):
        store = read_store(folder)
        own = store.vocabulary()
        if own.size > vocabulary.size or not (vocabulary.definition is None or vocabulary.has_tokenizer_of(own)):
            raise InputError(
                f"{folder}: was prepared with another tokenizer than the rest of the data. "
                "Prepare it with the same one: --tokenizer takes a prepared folder."
            )
        shards[folder] = store.shard
        if verify_store(store, cache):
            warnings += store.manifest.warnings + checks.lost_text(store, own, str(folder), cache)
    return Stream.of([shards[path] for path in found]), warnings
