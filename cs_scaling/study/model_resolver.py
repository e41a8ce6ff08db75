"""Makes a whole model of what a grid file asks for: our fields for a family's keys, and a shape for a count."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from cs_scaling.config.base import omit
from cs_scaling.config.design import Size
from cs_scaling.config.families import as_our_fields, has_their_keys
from cs_scaling.config.init_from import with_pretrained_parts
from cs_scaling.config.key_paths import KeyPath
from cs_scaling.config.models import Model, model_kinds
from cs_scaling.config.problems import explain
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.io.units import format_count
from cs_scaling.study.recipe import Recipe
from cs_scaling.study.shaping import as_a_family, shaped
from cs_scaling.study.sizing import SHAPE, Family, shape_for
from cs_scaling.study.spec_checker import SpecChecker
from cs_scaling.sweep.plan import RunSpec

PARAMS: KeyPath = ("model", "params")
NOTABLE_MISS = 0.1


class ModelResolver:
    """Each different model is worked out once, and kept by its repr."""

    def __init__(self, checker: SpecChecker, recipe: Recipe | None, warn: Callable[[str], None]) -> None:
        self._checker, self._folder, self._recipe, self._warn = checker, checker.grid.folder, recipe, warn
        self._shapes: dict[str, dict[str, Any]] = {}
        self._families: dict[str, dict[str, Any]] = {}

    def in_our_fields(self, spec: RunSpec) -> RunSpec:
        """With a Hugging Face model's keys as ours, so that a recipe and a size see what that model has."""
        context = {"folder": self._folder}
        run = with_pretrained_parts(spec.config, context) if "init_from" in spec.config else spec.config
        if not (isinstance(model := run.get("model"), dict) and _is_of_a_family(model)):
            return spec
        if (key := repr(model)) not in self._families:
            given = omit(model, "params")
            found = self._checker.check(spec, {"model": given, "steps": 1}).model
            assert isinstance(found, TransformerConfig)
            is_scaled = "params" in model and {"hidden_size", "num_hidden_layers"} <= found.model_fields_set
            fields = as_a_family(found) if is_scaled else as_our_fields(given, type(found).model_fields, self._folder)
            self._families[key] = fields | omit(model, *given)
        return replace(spec, config=run | {"model": self._families[key]})

    def sized(self, spec: RunSpec) -> RunSpec:
        """With a shape in place of `model.params`."""
        if (key := repr((spec.config["model"], spec.config.get("data")))) not in self._shapes:
            self._shapes[key] = self._shaped_model(spec)
        return replace(spec, config=spec.config | {"model": self._shapes[key]})

    def _shaped_model(self, spec: RunSpec) -> dict[str, Any]:
        model = {name: value for name, value in spec.config["model"].items() if name != "params"}
        if (params := self._checker.read(spec, PARAMS, Size)) is None:
            return model
        family = Family(**{name: self._checker.read(spec, ("model", name), Size) for name in SHAPE})
        if family.hidden_size and family.num_hidden_layers:
            cure = "remove hidden_size, num_hidden_layers or both from model"
            raise self._checker.problem(spec, ("model", "hidden_size"), f"a model is asked for by its count; {cure}")
        vocab_size = self._checker.vocab_size(spec)
        by_recipe = self._recipe if family == Family() else None

        def usual(params: float) -> dict[str, int]:
            return by_recipe.shape(params, vocab_size) if by_recipe else shape_for(round(params), vocab_size, family)

        try:
            model = shaped(model, params, vocab_size, usual)
        except ValidationError as error:
            problems = explain(error, model_kinds.class_of(model) or Model, model)
            raise self._checker.problem(spec, ("model", *(first := next(problems)).path), first.message) from None
        except ValueError as error:
            raise self._checker.problem(spec, PARAMS, str(error)) from None
        found = self._checker.check(spec, {"model": model, "steps": 1}).model.params(vocab_size)
        if abs(found / params - 1) > NOTABLE_MISS:
            self._warn(f"The nearest shape to {format_count(params)} parameters has {format_count(found)}.")
        return model


def _is_of_a_family(model: Mapping[str, Any]) -> bool:
    kind = model_kinds.class_of(model) or Model
    return issubclass(kind, TransformerConfig) and has_their_keys(model, kind.model_fields)
