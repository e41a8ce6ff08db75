"""Makes whole runs of what a grid file asks for: shapes for parameter counts, a design's lengths, and rules."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from cs_scaling.config.base import Whole, omit
from cs_scaling.config.data import Mixture
from cs_scaling.config.design import Amount, MixtureDesign, Size, least_mixtures
from cs_scaling.config.families import as_our_fields, has_their_keys
from cs_scaling.config.init_from import with_pretrained_parts
from cs_scaling.config.key_paths import KeyPath, dotted, leaves, look_up, split
from cs_scaling.config.models import Model, model_kinds
from cs_scaling.config.optimizer_base import optimizer_kinds
from cs_scaling.config.problems import Problem, explain, refusal
from cs_scaling.config.training import TrainingConfig
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.errors import InputError
from cs_scaling.io.units import format_count
from cs_scaling.runner import Columns, Runner
from cs_scaling.study import settings
from cs_scaling.study.designs import Point, points
from cs_scaling.study.mixture_design import comparable, sampled
from cs_scaling.study.recipe import RECIPES, Recipe
from cs_scaling.study.settings import BATCH_SIZE, BATCH_TOKENS, RATE, SCHEDULE, SEED, WARMUP
from cs_scaling.study.shaping import as_a_family, shaped
from cs_scaling.study.sizing import SHAPE, Family, shape_for, vocab_size_of
from cs_scaling.sweep.grid import Grid
from cs_scaling.sweep.plan import RunSpec, expand
from cs_scaling.tasks.language.runner import LanguageRunner

PARAMS: KeyPath = ("model", "params")
BUDGET_TOLERANCE = 0.01
NOTABLE_MISS = 0.1
LEAST_WARMUP = 50
_adapter = cache(TypeAdapter)
_RECIPE_KINDS = {("model",): "transformer", ("optimizer",): "muon", SCHEDULE: "warmup_stable_decay"}
_RIVALS: dict[str | int, KeyPath] = {
    "warmup_steps": ("warmup_steps", "warmup_frac"),
    "decay_frac": ("decay_frac", "decay_steps"),
}


class Request(NamedTuple):
    """A run as the grid file asks for it: a combination of its axes and, under a design, a size and a length."""

    spec: RunSpec
    point: Point | None

    def __str__(self) -> str:
        return ", ".join(filter(None, [str(self.point or ""), self.spec.label]))


class UnresolvableError(InputError):
    """No run meets the request. Each argument is a problem, with its line."""


class Resolver:
    """Sizes, designs and rules are for language models; other tasks' runs pass through."""

    def __init__(self, grid: Grid, runner: Runner[Any]) -> None:
        self.grid = grid
        self.warnings: list[str] = []
        self._runner = runner if isinstance(runner, LanguageRunner) else None
        self._fields = runner.config_type.model_fields
        # A large grid has few different models, lengths and data, so each is worked out once, and kept by its repr.
        self._checked: dict[str, TrainingConfig] = {}
        self._shapes: dict[str, dict[str, Any]] = {}
        self._families: dict[str, dict[str, Any]] = {}
        self._vocabularies: dict[str, int] = {}
        self._named_recipe = RECIPES.get(grid.file.recipe)
        for section in ("design", "rules", "recipe", "target"):
            if getattr(grid.file, section) and not self._runner:
                cure = "remove it" if section == "target" else "list the values under grid or variants"
                raise InputError(
                    f"{grid.where((section,))}: {section} is for the task language_model; for {grid.file.task}, {cure}."
                )
        self._rules = {self.path_of(name, ("rules", name)): name for name in grid.file.rules}
        if len(self._rules) < len(grid.file.rules):
            raise InputError(f"{grid.where(('rules',))}: two rules name the same setting; remove one.")
        for name, value in grid.pinned.items():  # --set overrules a rule
            for path, _ in leaves(value, split(name)):
                self._rules.pop(path, None)

    def path_of(self, name: str, origin: KeyPath) -> KeyPath:
        """The path of a setting that the grid file names at `origin`."""
        try:
            return settings.path_of(name, self._fields)
        except InputError as error:
            raise InputError(f"{self.grid.where(origin)}: {error}.") from None

    def resolve_grid(self) -> list[tuple[Request, list[RunSpec]]]:
        """Each request with its runs. Every problem is reported at once, each once."""
        resolved = []
        problems: list[str] = []
        for spec in expand(self.grid):
            for request in self._requests(spec):
                try:
                    if runs := self.resolve(request, {}):
                        resolved.append((request, runs))
                except UnresolvableError as error:
                    problems += error.args
        if problems:
            raise refusal(list(dict.fromkeys(problems)))
        if not resolved:
            raise InputError(f"{self.grid.where(('design', 'max_flops'))}: design.max_flops leaves no run; raise it.")
        return resolved

    def _requests(self, spec: RunSpec) -> list[Request]:
        design = self.grid.file.design
        if not isinstance(design, MixtureDesign):
            return [Request(spec, point) for point in (points(design) if design else [None])]
        try:
            data = self._check(spec, {"data": spec.config.get("data", {}), "steps": 1}).data
            if not isinstance(data, Mixture):
                raise ValueError("a design of mixtures needs data of kind: mixture, with its sources")
            mixtures = [each.model_dump(mode="json") for each in sampled(comparable(data), design.mixtures)]
        except UnresolvableError as error:
            raise refusal(list(error.args)) from None
        except ValueError as error:
            raise self._problem(spec, ("data",), str(error)) from None
        if len(mixtures) < (least := least_mixtures(1 + len(data.sources))):
            self.warnings.append(
                f"To find the best mixture of {len(data.sources)} sources takes design.mixtures: {least} or more."
            )
        specs = [replace(spec, config=spec.config | {"data": each}) for each in mixtures]
        rungs = points(design.ladder) if design.ladder else []
        proxy = min(rungs, key=lambda rung: (rung.params, -rung.length), default=None)
        return [
            *(Request(each, proxy) for each in specs),
            *(Request(specs[0], rung) for rung in rungs if rung != proxy),
        ]

    def resolve(self, request: Request, tuned: Mapping[KeyPath, object]) -> list[RunSpec]:
        """The run, once for each of the design's seeds, unless it is too costly. `tuned` values beat all others."""
        first, design = self._whole_run(request, tuned), self.grid.file.design
        if first is None or design is None or design.seeds == 1:
            return [first] if first else []
        own = self._read(first, SEED, Whole) or 0
        return [first, *(first.with_value(SEED, own + more, ("design", "seeds")) for more in range(1, design.seeds))]

    def _whole_run(self, request: Request, tuned: Mapping[KeyPath, object]) -> RunSpec | None:
        """The shape comes first, then what follows from the size, and last the length, in whole batches.

        None for a run over the design's `max_flops`.
        """
        spec, point = replace(request.spec, label=str(request)), request.point
        for path, value in tuned.items():
            spec = spec.with_value(path, value, ("tune",))
        if point:
            spec = self._at_point(spec, point)
        if self._runner:
            spec = self._in_our_fields(spec)
        if self._named_recipe:
            spec = _filled_in(spec, self._named_recipe.constants)
        if self._runner and isinstance(model := spec.config.get("model"), dict) and "params" in model:
            spec = self._sized(spec)
        if not (point or self._rules or self._named_recipe):
            return spec

        config, vocab_size = self._check(spec, spec.config), self._vocab_size(spec)
        try:
            params = config.model.params(vocab_size)
            per_token = config.model.flops_per_token(vocab_size, config.row_tokens)
        except ValueError as error:  # from a plug-in's own code
            raise self._problem(spec, ("model",), str(error)) from None
        tokens = point.tokens(params, per_token) if point else config.total_tokens
        if tokens * per_token > (getattr(self.grid.file.design, "max_flops", None) or math.inf):
            return None
        shortest = tokens * point.shortest / point.length if point else tokens
        spec = self._with_recipe(spec, params, shortest, config)
        for path, name in self._rules.items():
            if path not in tuned:
                value = self.grid.file.rules[name].apply(self._rule_value(spec, path, name), params, tokens)
                spec = spec.with_value(path, settings.rounded(path, value, config.row_tokens), ("rules", name))

        config = self._check(spec, spec.config)  # a rule may have changed the batch or the model
        if point:
            spec = self._with_length(spec, point, params, tokens, config.step_tokens)
        checked = {"model": config.model, "data": config.data}  # not to be checked again
        return replace(spec, config=spec.config | checked, columns=self._recipe_columns(spec, config, params, shortest))

    def _with_recipe(self, spec: RunSpec, params: int, shortest: float, config: TrainingConfig) -> RunSpec:
        """With the recipe's values for this size, but for those that the run or a rule has of its own."""
        if self._named_recipe is None or config.stages:
            return spec
        ruled = {path for path, name in self._rules.items() if self.grid.file.rules[name].value}
        batch_tokens = config.step_tokens
        if not (config.batch_size or config.batch_tokens or ruled & {BATCH_SIZE, BATCH_TOKENS}):
            batch_tokens = (rows := self._named_recipe.batch_size(params, config.row_tokens)) * config.row_tokens
            spec = _filled_in(spec, {BATCH_TOKENS: batch_tokens} if BATCH_TOKENS in self._rules else {BATCH_SIZE: rows})
        values = self._named_recipe.optimizer(params, batch_tokens, shortest)
        return _filled_in(spec, {path: value for path, value in values.items() if path not in ruled})

    def _recipe_columns(self, spec: RunSpec, config: TrainingConfig, params: int, shortest: float) -> Columns:
        """Which of the run's settings are the recipe's. The audit trusts those, and the big run takes them from it."""
        if (recipe := self._named_recipe) is None:
            return {}
        same = {"shape": _has_the_shape_of(recipe, config.model, self._vocab_size(spec))}
        if look_up(spec.config, ("optimizer", "kind")) == "muon":
            same["batch_size"] = config.step_tokens == config.row_tokens * recipe.batch_size(params, config.row_tokens)
            values = recipe.optimizer(params, config.step_tokens, shortest)
            same |= {settings.name_of(path): look_up(spec.config, path) == value for path, value in values.items()}
        return {"from_recipe": " ".join(name for name, is_same in same.items() if is_same)}

    def _problem(self, spec: RunSpec, path: KeyPath, message: str) -> UnresolvableError:
        return UnresolvableError(Problem(path, message).at(self.grid.where(spec.origin(path))))

    def _read(self, spec: RunSpec, path: KeyPath, kind: Any) -> Any:
        """A value that is needed before the run as a whole can be checked."""
        try:
            return None if (value := look_up(spec.config, path)) is None else _adapter(kind).validate_python(value)
        except ValidationError as error:
            raise self._problem(spec, path, next(explain(error, TrainingConfig, value)).message) from None

    def _check(self, spec: RunSpec, run: dict[str, Any]) -> TrainingConfig:
        """The run as a config, less its optimizer, which may be waiting for a rule."""
        given = {name: value for name, value in run.items() if name not in ("optimizer", "seed")}
        if (key := repr(given)) not in self._checked:
            try:
                self._checked[key] = TrainingConfig.model_validate(given, context={"folder": self.grid.folder})
            except ValueError as error:
                problems = explain(error, TrainingConfig, given)
                raise UnresolvableError(*(p.at(self.grid.where(spec.origin(p.path))) for p in problems)) from None
        return self._checked[key]

    def _vocab_size(self, spec: RunSpec) -> int:
        if (key := repr(spec.config.get("data"))) not in self._vocabularies:
            assert self._runner
            probe = self._check(spec, {"data": spec.config.get("data", {}), "steps": 1, "seq_len": 1})
            try:
                self._vocabularies[key] = vocab_size_of(self._runner.task_spec(probe).columns, probe.model.hidden_size)
            except ValueError as error:
                raise self._problem(spec, ("data",), str(error)) from None
        return self._vocabularies[key]

    def _at_point(self, spec: RunSpec, point: Point) -> RunSpec:
        """With the design's size. Its length is a stand-in until the batch is known."""
        for path in (PARAMS, ("tokens",), ("steps",), ("stages",)):
            if look_up(spec.config, path) is not None:
                raise self._problem(
                    spec, path, "the design sets each run's size and length; remove this, or the design"
                )
        if not isinstance(spec.config.get("model", {}), dict):
            raise self._problem(spec, ("model",), "expected a mapping such as {head_dim: 64}")
        return spec.with_value(PARAMS, max(1, round(point.params)), point.origin).with_value(
            ("tokens",), 1, point.origin
        )

    def _in_our_fields(self, spec: RunSpec) -> RunSpec:
        """With a Hugging Face model's keys as ours, so that a recipe and a size see what that model has."""
        context = {"folder": self.grid.folder}
        run = with_pretrained_parts(spec.config, context) if "init_from" in spec.config else spec.config
        if not (isinstance(model := run.get("model"), dict) and _is_of_a_family(model)):
            return spec
        if (key := repr(model)) not in self._families:
            given = omit(model, "params")
            found = self._check(spec, {"model": given, "steps": 1}).model
            assert isinstance(found, TransformerConfig)
            is_scaled = "params" in model and {"hidden_size", "num_hidden_layers"} <= found.model_fields_set
            fields = (
                as_a_family(found) if is_scaled else as_our_fields(given, type(found).model_fields, self.grid.folder)
            )
            self._families[key] = fields | omit(model, *given)
        return replace(spec, config=run | {"model": self._families[key]})

    def _sized(self, spec: RunSpec) -> RunSpec:
        """With a shape in place of `model.params`."""
        if (key := repr((spec.config["model"], spec.config.get("data")))) not in self._shapes:
            self._shapes[key] = self._shaped_model(spec)
        return replace(spec, config=spec.config | {"model": self._shapes[key]})

    def _shaped_model(self, spec: RunSpec) -> dict[str, Any]:
        model = {name: value for name, value in spec.config["model"].items() if name != "params"}
        if (params := self._read(spec, PARAMS, Size)) is None:
            return model
        family = Family(**{name: self._read(spec, ("model", name), Size) for name in SHAPE})
        if family.hidden_size and family.num_hidden_layers:
            cure = "remove hidden_size, num_hidden_layers or both from model"
            raise self._problem(spec, ("model", "hidden_size"), f"a model is asked for by its count; {cure}")
        vocab_size = self._vocab_size(spec)
        by_recipe = self._named_recipe if family == Family() else None

        def usual(params: float) -> dict[str, int]:
            return by_recipe.shape(params, vocab_size) if by_recipe else shape_for(round(params), vocab_size, family)

        try:
            model = shaped(model, params, vocab_size, usual)
        except ValidationError as error:
            problems = explain(error, model_kinds.class_of(model) or Model, model)
            raise self._problem(spec, ("model", *(first := next(problems)).path), first.message) from None
        except ValueError as error:
            raise self._problem(spec, PARAMS, str(error)) from None
        found = self._check(spec, {"model": model, "steps": 1}).model.params(vocab_size)
        if abs(found / params - 1) > NOTABLE_MISS:
            self.warnings.append(f"The nearest shape to {format_count(params)} parameters has {format_count(found)}.")
        return model

    def _rule_value(self, spec: RunSpec, path: KeyPath, name: str) -> float:
        """What a rule scales: its own value or the run's, of which there must be just one."""
        own, value = self._read(spec, path, Amount), self.grid.file.rules[name].value
        if (own is None) != (value is None):
            return float(own or value or 0)
        problem = (
            f"the rule has no value, and the run has no {dotted(path)} to scale; give one of them"
            if own is None
            else f"{self.grid.where(spec.origin(path))} gives a value too; remove the rule's to scale that one"
        )
        raise UnresolvableError(Problem(("rules", name), problem).at(self.grid.where(("rules", name))))

    def _with_length(self, spec: RunSpec, point: Point, params: int, tokens: float, batch: int) -> RunSpec:
        steps = max(1, round(tokens / batch))
        if point.unit == "FLOPs" and abs(miss := steps * batch / tokens - 1) > BUDGET_TOLERANCE:
            raise UnresolvableError(
                f"{self.grid.where(point.origin)}: {point} is {tokens / batch:.3g} steps, so whole steps miss the "
                f"budget by {abs(miss):.1%}. Use a smaller batch, a larger budget, or fewer sizes."
            )
        shortest = tokens * point.shortest / point.length
        usual_warmup = max(LEAST_WARMUP, params / batch)  # as many tokens as the model has parameters
        warmup = min(usual_warmup, settings.LONGEST_WARMUP * shortest / batch)
        return _with_shareable_schedule(spec.with_value(("tokens",), steps * batch, point.origin), int(warmup))


def _is_of_a_family(model: Mapping[str, Any]) -> bool:
    kind = model_kinds.class_of(model) or Model
    return issubclass(kind, TransformerConfig) and has_their_keys(model, kind.model_fields)


def _is_transformer(model: Mapping[str, Any]) -> bool:
    return issubclass(model_kinds.class_of(model) or Model, TransformerConfig)


@lru_cache(maxsize=1024)
def _has_the_shape_of(recipe: Recipe, model: Model, vocab_size: int) -> bool:
    """Experts are given the dense model's shape, whatever their router adds to it."""
    dense = model.replace(num_experts=1) if isinstance(model, TransformerConfig) and model.experts > 1 else model
    fields = dense.model_dump(mode="json")
    try:
        usual = shaped(
            omit(fields, *SHAPE), dense.params(vocab_size), vocab_size, lambda n: recipe.shape(n, vocab_size)
        )
    except ValueError:
        return False
    return all(fields.get(name) == usual[name] for name in SHAPE if name in usual)


def _filled_in(spec: RunSpec, values: Mapping[KeyPath, object]) -> RunSpec:
    """With the recipe's values where the run has none. Another kind of model, optimizer or schedule is left alone."""
    for path, value in values.items():
        around = (path[:depth] for depth in range(1, len(path)))
        parts = [(part, _RECIPE_KINDS[at]) for at in around if (part := look_up(spec.config, at)) is not None]
        is_ours = all(
            isinstance(part, dict)
            and (_is_transformer(part) if kind == "transformer" else part.get("kind", kind) == kind)
            for part, kind in parts
        )
        given = (look_up(spec.config, (*path[:-1], name)) for name in _RIVALS.get(path[-1], path[-1:]))
        if is_ours and all(each is None for each in given):
            spec = spec.with_value(path, value, ("recipe",))
    return spec


def _with_shareable_schedule(spec: RunSpec, warmup_steps: int) -> RunSpec:
    """With the schedule and the warmup under which lengths share a trunk, where the user chose none."""
    optimizer = spec.config.get("optimizer", {})
    if not isinstance(optimizer, dict) or not isinstance(schedule := optimizer.get("lr_scheduler") or {}, dict):
        return spec
    kind = optimizer_kinds.classes.get(str(optimizer.get("kind", optimizer_kinds.default)))
    peak = getattr(kind and kind.model_fields["lr_scheduler"].default, "peak_value", None)
    if not schedule and peak is None:  # its groups have their own schedules, or it has no default rate
        return spec
    if "kind" not in schedule:
        spec = spec.with_value((*SCHEDULE, "kind"), "warmup_stable_decay", ("design",))
    if "peak_value" not in schedule and peak is not None:
        spec = spec.with_value(RATE, peak, ("design",))
    if not {"warmup_steps", "warmup_frac"} & schedule.keys():
        spec = spec.with_value(WARMUP, warmup_steps, ("design",))
    return spec
