"""Unions of configs that are tagged by `kind` and open to users' own classes."""

import inspect
from collections.abc import Mapping, Set
from typing import Any, ClassVar, Generic, TypeVar, cast

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler, ValidationError
from pydantic_core import PydanticCustomError, core_schema

from cs_scaling.config.base import C, Config
from cs_scaling.errors import did_you_mean

K = TypeVar("K", bound=type[Config])


class Kinds(Generic[C]):
    """The registered subclasses of one base config. `Annotated[Base, kinds]` is their union.

    Unlike pydantic's own tagged union it takes a missing `kind`, and classes registered after it was made.
    """

    families: ClassVar[list["Kinds[Any]"]] = []

    def __init__(self, base: type[C], default: str) -> None:
        self.base, self.default = base, default
        self.classes: dict[str, type[Config]] = {}
        self.families.append(self)

    def register(self, cls: K) -> K:
        """A class decorator, after which configs and grid files can name the class by its `kind`."""
        config: type[Config] = cls
        field = config.model_fields.get("kind")
        if not issubclass(config, self.base) or field is None or not isinstance(field.default, str):
            raise TypeError(
                f'{cls.__name__} must subclass {self.base.__name__} and have a field like kind: Literal["a"] = "a"'
            )
        if inspect.isabstract(config):
            raise TypeError(f"{cls.__name__} must define {' and '.join(sorted(config.__abstractmethods__))}")
        owner = self.classes.get(field.default, cls)
        if (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):  # a rerun cell is welcome
            raise ValueError(f"The kind {field.default!r} already names {owner.__name__}; choose another.")
        self.classes[field.default] = cls
        return cls

    def class_of(self, fields: Mapping[str, Any]) -> type[Config] | None:
        """The class that these fields name, if there is one."""
        return self.classes.get(str(fields.get("kind", self.default)))

    def validate(self, value: object, context: Any = None) -> C:
        if isinstance(value, self.base):
            return value
        if not isinstance(value, Mapping):
            raise ValueError(f"expected a mapping such as {{kind: {self.default}}}, found {value!r}")
        kind = value.get("kind", self.default)
        if not isinstance(kind, str) or kind not in self.classes:
            hint = did_you_mean(kind, self.classes)
            raise PydanticCustomError("unknown_kind", "unknown kind {kind}. {hint}", {"kind": repr(kind), "hint": hint})
        try:
            return cast(C, self.classes[kind].model_validate(value, context=context))
        except ValidationError:
            if "kind" not in value:
                self._suggest_a_kind(value.keys())
            raise

    def _suggest_a_kind(self, keys: Set[str]) -> None:
        """Keys that all belong to another kind mean that `kind` was forgotten, not that one of them is misspelt."""
        if not (foreign := keys - self.classes[self.default].model_fields.keys()):
            return
        if fitting := [f"kind: {kind}" for kind, cls in self.classes.items() if keys <= cls.model_fields.keys()]:
            raise ValueError(f"the default kind, {self.default}, has no {min(foreign)}; add {' or '.join(fitting)}")

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        as_its_own_class = core_schema.simple_ser_schema("any")
        return core_schema.with_info_plain_validator_function(
            lambda value, info: self.validate(value, info.context), serialization=as_its_own_class
        )

    def __get_pydantic_json_schema__(self, schema: object, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"type": "object", "x-kinds": self.base.__name__}  # `cs-scaling schema` lists the members here
