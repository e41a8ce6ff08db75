"""The JSON Schema of the grid file. It describes what may be typed, which is looser than what a config holds."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from cs_scaling.config.design import Size
from cs_scaling.config.families import THEIR_KEYS
from cs_scaling.config.kinds import Kinds
from cs_scaling.sweep.grid import GridFile
from cs_scaling.sweep.plugins import TASKS, runner_type

Schema = dict[str, Any]
_NUMBER = r"^\s*[+-]?[\d_,]*\.?\d*([eE][+-]?\d+)?\s*[kKmMbBgGtT]?\s*$"
_COMPLETE = (
    *("ScalingRule", "PowerFactor", "TuningConfig", "RecordedForecast", "ExpectedCurve", "Target"),
    *("LadderDesign", "IsoFlopDesign"),
)
"""A run's parts may be completed by an axis, a variant or a rule, so only these have required keys."""


class _AsTyped(GenerateJsonSchema):
    """A number may be text such as `2B`, a name may look like a number, and one value may stand for a list."""

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": _NUMBER}

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": _NUMBER}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().function_before_schema(schema)
        if found.get("type") == "string":
            return found | {"type": ["string", "number"]}
        return {"anyOf": [found, found.get("items", {})]} if found.get("type") == "array" else found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def grid_schema() -> Schema:
    """The schema for the built-in tasks, and for every kind that is registered by now."""
    configs = {task: runner_type(task, Path.cwd()).config_type for task in TASKS}
    families = {family.base.__name__: family for family in Kinds.families}
    models: list[type[BaseModel]] = [GridFile, *configs.values()]
    models += [cls for family in families.values() for cls in family.classes.values()]
    refs, found = models_json_schema([(model, "validation") for model in models], schema_generator=_AsTyped)
    definitions = _expanded(found["$defs"])
    for name, definition in definitions.items():
        if name not in _COMPLETE:
            definition.pop("required", None)
    for name, family in families.items():
        definitions[f"Any{name}"] = _union(
            family, {kind: refs[cls, "validation"] for kind, cls in family.classes.items()}
        )
    _add_shorthands(definitions)

    grid = definitions.pop("GridFile")
    for name in ("name", "plugins", "base", "grid", "variants", "rules", "execution"):  # an empty section is absent
        section = grid["properties"][name]
        grid["properties"][name] = {"description": section.get("description", ""), "anyOf": [section, {"type": "null"}]}
    bases = [
        _when(
            "task",
            task,
            GridFile.model_fields["task"].default,
            {"properties": {"base": _or_null(refs[config, "validation"])}},
        )
        for task, config in configs.items()
    ]
    head = {"$schema": _AsTyped.schema_dialect, "title": "A cs_scaling grid file"}
    return grid | head | {"allOf": bases, "$defs": definitions}


def _or_null(schema: Schema) -> Schema:
    return {"if": {"type": "null"}, "else": schema}


def _when(key: str, value: str, default: str, then: Schema) -> Schema:
    return {"if": {"properties": {key: {"const": value}}, "required": [key] * (value != default)}, "then": then}


def _union(family: Kinds[Any], members: dict[str, Schema]) -> Schema:
    """A kind that is not listed may be a plug-in's, so it passes."""
    kind = {"anyOf": [{"enum": list(members)}, {"type": "string"}], "default": family.default}
    cases = [_when("kind", name, family.default, member) for name, member in members.items()]
    return {"type": "object", "properties": {"kind": kind}, "allOf": cases}


def _expanded(node: Any) -> Any:
    """With each `x-kinds` marker made a reference to its union."""
    if isinstance(node, list):
        return [_expanded(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "x-kinds" in node:
        described = {key: node[key] for key in ("description",) if key in node}
        return {"$ref": f"#/$defs/Any{node['x-kinds']}", **described}
    return {key: _expanded(value) for key, value in node.items()}


def _add_shorthands(definitions: dict[str, Schema]) -> None:
    """The other ways to write a field, which its config turns into the one that it declares."""

    def also(model: str, field: str, other: Schema) -> None:
        usual = definitions[model]["properties"][field]
        definitions[model]["properties"][field] = {"description": usual.get("description", ""), "anyOf": [usual, other]}

    def ref(name: str) -> Schema:
        return {"$ref": f"#/$defs/{name}"}

    also("GridFile", "variants", {"type": "array", "items": ref("Variant")})
    also("TrainingConfig", "init_from", {"type": "string"})
    also("GroupedOptimizerConfig", "groups", {"type": "object", "additionalProperties": ref("ParamGroup")})
    definitions["WeightedSource"]["additionalProperties"] = True
    size = TypeAdapter(Size).json_schema(schema_generator=_AsTyped)
    definitions["TransformerConfig"]["properties"]["params"] = size | {
        "description": "The parameter count, from which the width and the depth follow unless they are given."
    }
    definitions["TransformerConfig"]["properties"]["config"] = {
        "type": "string",
        "description": "The path of a Hugging Face config.json, or of its folder. Keys beside it overrule the file's.",
    }
    ours, pasted = definitions["TransformerConfig"], [{"required": [key]} for key in sorted(THEIR_KEYS - {"config"})]
    definitions["TransformerConfig"] = {"if": {"anyOf": pasted}, "then": {"type": "object"}, "else": ours}
    definitions["AnyLengths"] = {"anyOf": [definitions["AnyLengths"], {"type": "array", "items": {"type": "number"}}]}
    rmsprop = {"if": {"required": ["kind"]}, "then": ref("AnyOptimizer"), "else": ref("RMSpropConfig")}
    definitions["ClimateConfig"]["properties"]["optimizer"] = rmsprop
