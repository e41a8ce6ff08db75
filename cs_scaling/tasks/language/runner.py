"""The runner of `task: language_model`, and each run's id and counts. Planning our transformer imports no JAX."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import cast

from cs_scaling.config.base import digest
from cs_scaling.config.data import DataSource
from cs_scaling.config.models import Model
from cs_scaling.config.training import TrainingConfig
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.data import Corpus, CorpusFacts, open_corpus, peek_corpus
from cs_scaling.data.cache import Cache
from cs_scaling.data.mixtures import mixture_columns
from cs_scaling.io.bucket_path import AnyPath
from cs_scaling.io.files import location
from cs_scaling.models.kernels import Kernels
from cs_scaling.runner import RunContext, RunInfo
from cs_scaling.store import Store
from cs_scaling.store.parents import find_parent
from cs_scaling.tasks.language.attention_kernel import KernelChooser
from cs_scaling.tasks.language.benchmark_plan import with_benchmarks
from cs_scaling.tasks.language.blank_corpus import BlankCorpus
from cs_scaling.tasks.language.continuing import continued
from cs_scaling.tasks.language.phases import make_phases, windows_read
from cs_scaling.tasks.language.pretrained import from_pretrained, weight_files
from cs_scaling.train.runner import TrainingRunner
from cs_scaling.train.task import Task, TaskSpec

_cached_digest = lru_cache(maxsize=1024)(digest)  # a large grid has few models
_HASHED_ELSEWHERE = {"model", "data", "stages", "optimizer", "seed", "divergence", "eval_tokens"}
_LENGTHS = {"seq_len", "batch_size", "batch_tokens", "tokens", "steps"}


class LanguageRunner(TrainingRunner[TrainingConfig]):
    config_type = TrainingConfig

    def __init__(self, setting: RunContext) -> None:
        super().__init__(setting)
        self._attention = KernelChooser(setting)
        self._corpora: dict[DataSource, Corpus] = {}
        self._facts: dict[Hashable, CorpusFacts] = {}
        self._specs: dict[Hashable, TaskSpec] = {}

    def corpus(self, data: DataSource) -> Corpus:
        if data not in self._corpora:
            self._corpora[data] = open_corpus(data, self.run_context.cache, self.run_context.progress)
        return self._corpora[data]

    def task_spec(self, config: TrainingConfig) -> TaskSpec:
        """Cached, since a large grid has few task specs, and they would be much of its planning."""
        kernel = self._attention.choose(config)
        key = (kernel, *(value for name, value in vars(config).items() if name not in ("optimizer", "seed")))
        if config.init_from:  # its optimizer is checked against the parent's
            key += (config.optimizer,)
        if (spec := self._specs.get(key)) is None:
            data = (config.data, config.row_tokens, config.mask_documents, config.predicts_prefixes)
            if data not in self._facts:
                self._facts[data] = self._checked_facts(config)
            spec_of = partial(language_spec, corpus=self._facts[data], attention=kernel)
            spec = spec_of(config)
            cache = Cache(self.run_context.cache, self.run_context.progress, self.run_context.dry_run)
            if config.benchmarks:
                spec = with_benchmarks(config, spec, None if cache.dry_run else self.corpus(config.data), cache)
            if config.init_from and config.init_from.pretrained:
                spec = from_pretrained(config, spec, self._facts[data].vocab_size, cache)
            elif config.init_from:
                parent = find_parent(config.init_from.run, config.init_from.step, self._store)
                spec = continued(config, spec, parent, spec_of, self._tokenizer_of)
            self._specs[key] = spec
        return spec

    def describe(self, config: TrainingConfig) -> RunInfo:
        """A run that has begun needs its parent's weights no longer."""
        info, store = super().describe(config), self._store if config.init_from else None
        if config.init_from and (start := self.task_spec(config).start) and (missing := start.parent.missing()):
            places = (store.run(info.run_id), store.trunk_of(info)) if store else ()
            if not any(place and place.holds_work() for place in places):
                raise ValueError(f"init_from: {missing}")
        return info

    @cached_property
    def _store(self) -> Store | None:
        return Store(self.run_context.store) if self.run_context.store else None

    def _tokenizer_of(self, config: TrainingConfig) -> str | None:
        with suppress(ValueError):
            return peek_corpus(config.data, self.run_context.cache).vocabulary_fingerprint
        return None

    def _checked_facts(self, config: TrainingConfig) -> CorpusFacts:
        prefixes = config.predicts_prefixes
        if self.run_context.dry_run:
            facts = peek_corpus(config.data, self.run_context.cache)
        else:
            corpus = self.corpus(config.data)
            corpus.check(config.row_tokens, config.mask_documents)
            if prefixes and corpus.token_bytes() is None:
                raise ValueError("prefix_weights need to know each token's bytes; give the data a tokenizer")
            facts = corpus.facts
        if prefixes and facts.vocab_size == 256:
            idle = "prefix_weights do nothing with a byte vocabulary, where no token is a prefix of another."
            return replace(facts, warnings=(*facts.warnings, idle))
        return facts

    def files_read(self, config: TrainingConfig) -> set[AnyPath]:
        folder = config.init_from and config.init_from.pretrained
        others = [*(weight_files(folder) if folder else ()), *(location(each.path) for each in config.benchmarks)]
        return self.corpus(config.data).token_files() | set(others)

    def try_devices(self, config: TrainingConfig) -> list[str]:
        return self._attention.try_kernel(config, self.task_spec(config).phases)

    def task(self, config: TrainingConfig, kernels: Kernels) -> Task:
        from cs_scaling.tasks.language.task import LanguageTask

        experts = "ragged" if self.run_context.hardware.platform == "tpu" else "blocks"
        kernels = replace(kernels, attention=self._attention.choose(config), experts=experts)
        blank = self.run_context.dry_run and cast(Corpus, BlankCorpus(self._checked_facts(config)))
        return LanguageTask(config, self.task_spec(config), blank or self.corpus(config.data), kernels)

    def review(self, configs: Sequence[TrainingConfig]) -> list[str]:
        warnings = []
        if len({config.model.hidden_size for config in configs if config.optimizer.uses_eps_root}) > 1:
            warnings.append(
                "AdamW's eps_root is on in a sweep over sizes. It shrinks wider models' updates more, which bends "
                "the law; set eps_root: 0."
            )
        if self.run_context.hardware.platform != "cpu" and any(c.model.compute_dtype == "float32" for c in configs):
            warnings.append("Some runs compute in float32, which is slow on an accelerator; set model.dtype: bfloat16.")
        return warnings


def _may_need_a_mask(model: Model) -> bool:
    """Whether heads are too wide, before Hopper, to tell cuDNN the documents. JAX cannot vmap over a mask instead."""
    return model.attention_sizes is not None and model.attention_sizes[-1] > 104


def _model_warnings(model: Model, vocab_size: int) -> Iterator[str]:
    if (rows := model.table_rows(vocab_size)) > 1.1 * vocab_size + 128:
        yield (
            f"model.vocab_size is {rows:,}, and the data uses only {vocab_size:,} tokens. Give the data this model's "
            "tokenizer, or set model.vocab_size to null."
        )
    if isinstance(model, TransformerConfig) and model.experts > model.num_experts_per_tok == 1 and model.norm_topk_prob:
        yield (
            "With one expert for each token, norm_topk_prob makes its weight 1, so the router learns only balance. "
            "Set it to false."
        )


def language_spec(config: TrainingConfig, corpus: CorpusFacts, attention: str) -> TaskSpec:
    model, stages, tokens = config.model, config.stages, config.total_tokens
    model.check_counts(corpus.vocab_size)
    infos, copies, rows = model.param_infos(), {}, model.table_rows(corpus.vocab_size)
    params, total = model.params(rows), model.params_total(rows)
    if stages and stages.untie_step is not None:
        infos = {"embedding": replace(infos["head"], role="embedding"), **infos}
        copies[stages.untie_step + 1] = ("head", "embedding")
        total += rows * model.hidden_size
    model_digest = _cached_digest(model.effective(stages, corpus.vocab_size))
    rest = (
        corpus.vocabulary_fingerprint if config.predicts_prefixes else None,
        stages and stages.meaning_without(["final_long_window"]),  # that one only scores
        config.meaning_without(_HASHED_ELSEWHERE | _LENGTHS),
        config.row_tokens,
        config.step_tokens,
    )
    data = corpus.batch_fingerprint(config.mask_documents) or _cached_digest(config.data)  # a dry run may lack it
    final_window = stages and stages.final_long_window
    phases = tuple(make_phases(config, rows, attention != "plain"))
    read = config.row_tokens * sum(windows_read(phase, config.row_tokens) for phase in phases)
    mixed, starved = mixture_columns(config.data, corpus, read // config.row_tokens, config.row_tokens)
    inputs = {"data": corpus.batch_fingerprint(config.mask_documents), "tokenizer": corpus.vocabulary_fingerprint}
    return TaskSpec(
        meaning=digest(model_digest, data, *rest),
        program=digest(model_digest, corpus.vocab_size, final_window, *rest),
        score_key=digest(corpus.score_fingerprint(config.mask_documents), config.eval_tokens, final_window),
        phases=phases,
        weights=total,
        table_weights=rows * model.hidden_size,
        infos=infos,
        layers=model.num_hidden_layers,
        tensor_shards=model.tensor_shards,
        pads_rows=stages is not None,
        packs=model.experts == 1 and not (attention == "cudnn" and config.mask_documents and _may_need_a_mask(model)),
        stages=stages,
        copies=copies,
        columns={
            "params": params,
            "params_non_embedding": model.params_non_embedding,
            "params_total": total,
            **({"experts": model.experts} if model.experts > 1 else {}),
            "tokens": tokens,
            "unique_tokens": corpus.train_tokens and min(tokens, corpus.train_tokens),
            "epochs": corpus.epochs(read),
            "batch_tokens": round(tokens / config.total_optimizer_steps),
            **mixed,
        },
        warnings=(*corpus.warnings, *starved, *_model_warnings(model, corpus.vocab_size)),
        experts=model.experts,
        expert_weights=model.expert_params,
        inputs={name: hashed for name, hashed in inputs.items() if hashed},
    )
