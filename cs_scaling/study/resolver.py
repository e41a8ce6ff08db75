"""Makes whole runs of what a grid file asks for: a design's sizes and lengths, the recipe's values, and rules."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from cs_scaling.config.base import Whole
from cs_scaling.config.data import Mixture
from cs_scaling.config.design import Amount, MixtureDesign, least_mixtures
from cs_scaling.config.key_paths import KeyPath, dotted, leaves, look_up, split
from cs_scaling.config.optimizer_base import optimizer_kinds
from cs_scaling.config.problems import Problem, refusal
from cs_scaling.errors import InputError
from cs_scaling.runner import Runner
from cs_scaling.study import settings
from cs_scaling.study.designs import Point, points
from cs_scaling.study.mixture_design import comparable, sampled
from cs_scaling.study.model_resolver import PARAMS, ModelResolver
from cs_scaling.study.recipe import RECIPES
from cs_scaling.study.recipe_defaults import filled_in, recipe_columns, with_recipe
from cs_scaling.study.settings import RATE, SCHEDULE, SEED, WARMUP
from cs_scaling.study.spec_checker import SpecChecker, UnresolvableError
from cs_scaling.sweep.grid import Grid
from cs_scaling.sweep.plan import RunSpec, expand
from cs_scaling.tasks.language.runner import LanguageRunner

BUDGET_TOLERANCE = 0.01
LEAST_WARMUP = 50


class Request(NamedTuple):
    """A run as the grid file asks for it: a combination of its axes and, under a design, a size and a length."""

    spec: RunSpec
    point: Point | None

    def __str__(self) -> str:
        return ", ".join(filter(None, [str(self.point or ""), self.spec.label]))


class Resolver:
    """Sizes, designs and rules are for language models; other tasks' runs pass through."""

    def __init__(self, grid: Grid, runner: Runner[Any]) -> None:
        self.grid = grid
        self.warnings: list[str] = []
        self._runner = runner if isinstance(runner, LanguageRunner) else None
        self._fields = runner.config_type.model_fields
        self._named_recipe = RECIPES.get(grid.file.recipe)
        self._checker = SpecChecker(grid, self._runner)
        self._models = ModelResolver(self._checker, self._named_recipe, self.warnings.append)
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
            data = self._checker.check(spec, {"data": spec.config.get("data", {}), "steps": 1}).data
            if not isinstance(data, Mixture):
                raise ValueError("a design of mixtures needs data of kind: mixture, with its sources")
            mixtures = [each.model_dump(mode="json") for each in sampled(comparable(data), design.mixtures)]
        except UnresolvableError as error:
            raise refusal(list(error.args)) from None
        except ValueError as error:
            raise self._checker.problem(spec, ("data",), str(error)) from None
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
        own = self._checker.read(first, SEED, Whole) or 0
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
            spec = self._models.in_our_fields(spec)
        if self._named_recipe:
            spec = filled_in(spec, self._named_recipe.constants)
        if self._runner and isinstance(model := spec.config.get("model"), dict) and "params" in model:
            spec = self._models.sized(spec)
        if not (point or self._rules or self._named_recipe):
            return spec

        config, vocab_size = self._checker.check(spec, spec.config), self._checker.vocab_size(spec)
        try:
            params = config.model.params(vocab_size)
            per_token = config.model.flops_per_token(vocab_size, config.row_tokens)
        except ValueError as error:  # from a plug-in's own code
            raise self._checker.problem(spec, ("model",), str(error)) from None
        tokens = point.tokens(params, per_token) if point else config.total_tokens
        if tokens * per_token > (getattr(self.grid.file.design, "max_flops", None) or math.inf):
            return None
        shortest = tokens * point.shortest / point.length if point else tokens
        if (recipe := self._named_recipe) and not config.stages:
            rules = {path: self.grid.file.rules[name] for path, name in self._rules.items()}
            spec = with_recipe(recipe, spec, config, params, shortest, rules)
        for path, name in self._rules.items():
            if path not in tuned:
                value = self.grid.file.rules[name].apply(self._rule_value(spec, path, name), params, tokens)
                spec = spec.with_value(path, settings.rounded(path, value, config.row_tokens), ("rules", name))

        config = self._checker.check(spec, spec.config)  # a rule may have changed the batch or the model
        if point:
            spec = self._with_length(spec, point, params, tokens, config.step_tokens)
        checked = {"model": config.model, "data": config.data}  # not to be checked again
        columns = (
            recipe_columns(recipe, spec, config, params, shortest, self._checker.vocab_size(spec)) if recipe else {}
        )
        return replace(spec, config=spec.config | checked, columns=columns)

    def _at_point(self, spec: RunSpec, point: Point) -> RunSpec:
        """With the design's size. Its length is a stand-in until the batch is known."""
        for path in (PARAMS, ("tokens",), ("steps",), ("stages",)):
            if look_up(spec.config, path) is not None:
                raise self._checker.problem(
                    spec, path, "the design sets each run's size and length; remove this, or the design"
                )
        if not isinstance(spec.config.get("model", {}), dict):
            raise self._checker.problem(spec, ("model",), "expected a mapping such as {head_dim: 64}")
        return spec.with_value(PARAMS, max(1, round(point.params)), point.origin).with_value(
            ("tokens",), 1, point.origin
        )

    def _rule_value(self, spec: RunSpec, path: KeyPath, name: str) -> float:
        """What a rule scales: its own value or the run's, of which there must be just one."""
        own, value = self._checker.read(spec, path, Amount), self.grid.file.rules[name].value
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
