"""Optimizers that divide the parameters among other optimizers."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cs_scaling.config.base import Config, Text
from cs_scaling.config.optimizer_base import (
    Clock,
    Infos,
    Optimizer,
    OptimizerConfig,
    Values,
    optimizer_kinds,
    register_optimizer,
)
from cs_scaling.config.parameters import Role
from cs_scaling.config.schedules import Array, NonNegative, Schedule, ScheduleConfig, Trunk
from cs_scaling.errors import InputError, did_you_mean

if TYPE_CHECKING:
    import optax


class _Rescaled(Schedule):
    """Another schedule's shape, at this one's peak."""

    kind: str = "rescaled"
    shape: Schedule

    def rate(self, step: Array, n_steps: int, xp: ModuleType) -> Array:
        shape = self.shape if self.shape.peak_value else self.shape.replace(peak_value=1.0, init_value=0.0)
        return shape.rate(step, n_steps, xp) * (self.peak_value / shape.peak_value)


def at_peak(schedule: Schedule, peak_value: float) -> Schedule:
    return _Rescaled.model_construct(shape=schedule, peak_value=peak_value)


@dataclass(frozen=True)
class Part:
    """An optimizer and the parameters that it takes: with neither roles nor paths, those that no other part does."""

    name: str
    optimizer: Optimizer
    roles: tuple[Role, ...] = ()
    paths: tuple[str, ...] = ()
    follows_ramp: bool = True

    def selects(self, path: str, role: Role) -> bool:
        by_role, by_path = role in self.roles, any(fnmatchcase(path, pattern) for pattern in self.paths)
        return by_role and by_path if self.roles and self.paths else by_role or by_path


class Partitioned(Optimizer):
    """An optimizer made of named parts, under one clip. Its state is a dict by name; a value is "NAME/PART"."""

    def parts(self) -> list[Part]:
        raise NotImplementedError

    def hyperparameters(self, clock: Clock) -> dict[str, Array]:
        values = {}
        for part in self.parts():
            own = part.optimizer.hyperparameters(clock if part.follows_ramp else replace(clock, momentum=None))
            for key, value in own.items():
                name, *inner = key.split("/")
                values["/".join([name, part.name, *inner])] = value
        return values if self.grad_clip_norm is None else values | {"grad_clip_norm": self.grad_clip_norm}

    def bound_transform(self, values: Values, infos: Infos) -> "optax.GradientTransformation":
        return self.transform(values, infos)  # each part binds its own

    def transform(self, values: Values, infos: Infos) -> "optax.GradientTransformation":
        from cs_scaling.optim.wrappers import partition

        keys = [(key, *key.split("/")) for key in values if "/" in key]
        rules, members = {}, {}
        for part, own_infos in self._divide(infos):
            own = {"/".join([name, *inner]): values[key] for key, name, owner, *inner in keys if owner == part.name}
            rules[part.name], members[part.name] = part.optimizer.bound_transform(own, own_infos), list(own_infos)
        return partition(rules, members)

    def destinations(self, infos: Infos) -> dict[str, str]:
        return {path: part.name for part, own in self._divide(infos) for path in own}

    def _divide(self, infos: Infos) -> list[tuple[Part, Infos]]:
        parts = self.parts()
        rest = [part.name for part in parts if not (part.roles or part.paths)]
        owners = {
            path: [part.name for part in parts if part.selects(path, info.role)] or rest for path, info in infos.items()
        }
        problems = [
            f"the parameter {path!r} ({infos[path].role}) is in "
            + (f"the groups {' and '.join(map(repr, names))}" if names else "no group")
            for path, names in owners.items()
            if len(names) != 1
        ]
        if problems:
            more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
            raise InputError(
                f"{'; '.join(problems[:8])}{more}. Change the groups' roles or paths so that each parameter is in one; "
                "a group with neither takes all that the others leave."
            )
        divided = [(part, {path: infos[path] for path in infos if owners[path] == [part.name]}) for part in parts]
        for part, own in divided:
            if part.paths and not own:
                raise InputError(
                    f"the group {part.name!r} selects no parameter with the paths {list(part.paths)}. "
                    f"{did_you_mean(part.paths[0], infos)}"
                )
        return list(divided)


def _one_or_many(value: object) -> object:
    return (value,) if isinstance(value, str) else value


class ParamGroup(Config):
    """Some parameters and their optimizer. With neither `roles` nor `paths`, it takes what no other group does."""

    name: Text
    """The group's name in logs and in the optimizer's state."""
    roles: Annotated[tuple[Role, ...], BeforeValidator(_one_or_many)] = ()
    """Selects parameters by role."""
    paths: Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)] = ()
    """Selects parameters by patterns such as `blocks/mlp/*`. With `roles` too, a parameter must match both."""
    optimizer: OptimizerConfig
    """What updates them."""
    peak_value: NonNegative | None = None
    """This group's peak rate under a shared schedule; by default, that schedule's."""

    @model_validator(mode="after")
    def _fits_in_a_grouped_optimizer(self) -> Self:
        if "/" in self.name:
            raise ValueError(f"a group's name cannot contain '/', found {self.name!r}")
        if isinstance(self.optimizer, GroupedOptimizerConfig):
            raise ValueError(f"groups cannot be nested; list the groups inside {self.name!r} beside the others")
        if self.optimizer.grad_clip_norm not in (None, _default(self.optimizer, "grad_clip_norm")):
            raise ValueError(f"one clip covers all groups; move grad_clip_norm from {self.name!r} up beside `groups`")
        return self


def _default(config: Config, field: str) -> object:
    return type(config).model_fields[field].get_default(call_default_factory=True)


def _with_schedule_if_required(group: Any, schedule: Any) -> Any:
    """A raw group whose optimizer, if it must have a schedule as SGD must, has the shared one."""
    optimizer = group.get("optimizer") if isinstance(group, Mapping) else None
    cls = optimizer_kinds.classes.get(str(optimizer.get("kind"))) if isinstance(optimizer, Mapping) else None
    if optimizer is None or cls is None or not cls.model_fields["lr_scheduler"].is_required():
        return group
    return {**group, "optimizer": {"lr_scheduler": schedule, **optimizer}}


@register_optimizer
class GroupedOptimizerConfig(Partitioned):
    """Named groups of parameters, each with its own optimizer, as in `optax.partition`."""

    kind: Literal["grouped"] = "grouped"
    lr_scheduler: ScheduleConfig | None = None  # type: ignore[assignment]
    """One shape for all groups, each at its own `peak_value`. Without it, each optimizer has its own schedule."""
    groups: Annotated[tuple[ParamGroup, ...], Field(min_length=1)]
    """A list of groups, or a mapping from name to group."""

    @model_validator(mode="before")
    @classmethod
    def _read_groups(cls, given: Any) -> Any:
        groups = given.get("groups") if isinstance(given, Mapping) else None
        if isinstance(groups, Mapping):
            groups = [
                {"name": name, **group} if isinstance(group, Mapping) else group for name, group in groups.items()
            ]
        if not isinstance(groups, list | tuple):
            return given
        if given.get("lr_scheduler") is not None:
            groups = [_with_schedule_if_required(group, given["lr_scheduler"]) for group in groups]
        return {**given, "groups": groups}

    @model_validator(mode="after")
    def _groups_are_distinct(self) -> Self:
        names = [group.name for group in self.groups]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two groups are named {twice[0]!r}; rename one")
        if len(rest := [group.name for group in self.groups if not (group.roles or group.paths)]) > 1:
            raise ValueError(f"only one group can take the rest; give roles or paths to {rest[0]!r} or {rest[1]!r}")
        return self

    @model_validator(mode="after")
    def _each_group_has_one_schedule(self) -> Self:
        for group in self.groups:
            if self.lr_scheduler is None and group.peak_value is not None:
                raise ValueError(
                    f"the peak_value of {group.name!r} scales a shared schedule; "
                    "add an lr_scheduler beside `groups`, or give the group's optimizer its own"
                )
            unchosen = (self.lr_scheduler, _default(group.optimizer, "lr_scheduler"))
            if self.lr_scheduler is not None and group.optimizer.lr_scheduler not in unchosen:
                raise ValueError(
                    f"{group.name!r} has a schedule of its own as well as the shared one; "
                    "give the group a peak_value in its place, or remove the shared lr_scheduler"
                )
        return self

    def parts(self) -> list[Part]:
        parts = []
        for group in self.groups:
            changes: dict[str, object] = {"grad_clip_norm": None}
            if (shared := self.lr_scheduler) is not None:
                changes["lr_scheduler"] = shared if group.peak_value is None else at_peak(shared, group.peak_value)
            parts.append(Part(group.name, group.optimizer.model_copy(update=changes), group.roles, group.paths))
        return parts

    def destinations(self, infos: Infos) -> dict[str, str]:
        return {
            path: f"{part.name}: {destination}"
            for part, own in self._divide(infos)
            for path, destination in part.optimizer.destinations(own).items()
        }

    def _scheduled(self) -> list[Optimizer]:
        """Each group's optimizer under the schedule that it follows, but for its peak."""
        shared = {} if self.lr_scheduler is None else {"lr_scheduler": self.lr_scheduler}
        return [group.optimizer.model_copy(update=shared) for group in self.groups]

    def check(self, n_steps: int) -> None:
        for group, optimizer in zip(self.groups, self._scheduled(), strict=True):
            try:
                optimizer.check(n_steps)
            except InputError as error:
                raise InputError(f"in the group {group.name!r}, {error}") from None

    def check_scaling(self) -> None:
        for group in self.groups:
            group.optimizer.check_scaling()

    def structure(self) -> Hashable:
        groups = tuple((part.name, part.roles, part.paths, part.optimizer.structure()) for part in self.parts())
        return self.kind, self.numerics, self.grad_clip_norm is None, groups

    def trunk(self, n_steps: int) -> Trunk | None:
        trunks = [trunk for optimizer in self._scheduled() if (trunk := optimizer.trunk(n_steps))]
        if len(trunks) < len(self.groups):
            return None
        groups = [group.meaning() | {"optimizer": key} for group, (key, _) in zip(self.groups, trunks, strict=True)]
        return self.meaning() | {"lr_scheduler": None, "groups": groups}, min(steps for _, steps in trunks)

    def sharing_obstacle(self) -> str | None:
        for group, optimizer in zip(self.groups, self._scheduled(), strict=True):
            if obstacle := optimizer.sharing_obstacle():
                return f"In the group {group.name!r}: {obstacle}"
        return None

    @property
    def peak_lr(self) -> float:
        return self.parts()[0].optimizer.peak_lr

    def warmup(self, n_steps: int) -> int:
        return self._scheduled()[0].warmup(n_steps)

    @property
    def uses_eps_root(self) -> bool:
        return any(group.optimizer.uses_eps_root for group in self.groups)

    @property
    def has_momentum(self) -> bool:
        return any(group.optimizer.has_momentum for group in self.groups)

    def with_constant_default(self) -> Self:
        if self.lr_scheduler is None:
            groups = [group.replace(optimizer=group.optimizer.with_constant_default()) for group in self.groups]
            return self.replace(groups=groups)
        return super().with_constant_default()

    def replace(self, **changes: object) -> Self:
        """A checked copy with some fields changed. Groups that repeat the shared schedule follow it to the new."""
        if (new := changes.get("lr_scheduler")) is not None and "groups" not in changes:
            changes["groups"] = [
                group.replace(optimizer=group.optimizer.replace(lr_scheduler=new))
                if group.optimizer.lr_scheduler == self.lr_scheduler
                else group
                for group in self.groups
            ]
        return super().replace(**changes)
