"""Checks the parts of a run that is not yet whole, and names the grid file's line for each problem."""

from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cs_scaling.config.key_paths import KeyPath, look_up
from cs_scaling.config.problems import Problem, explain
from cs_scaling.config.training import TrainingConfig
from cs_scaling.errors import InputError
from cs_scaling.study.sizing import vocab_size_of
from cs_scaling.sweep.grid import Grid
from cs_scaling.sweep.plan import RunSpec
from cs_scaling.tasks.language.runner import LanguageRunner

_adapter = cache(TypeAdapter)


class UnresolvableError(InputError):
    """No run meets the request. Each argument is a problem, with its line."""


class SpecChecker:
    """A large grid has few different models, lengths and data, so each is checked once, and kept by its repr."""

    def __init__(self, grid: Grid, runner: LanguageRunner | None) -> None:
        self.grid, self._runner = grid, runner
        self._checked: dict[str, TrainingConfig] = {}
        self._vocabularies: dict[str, int] = {}

    def problem(self, spec: RunSpec, path: KeyPath, message: str) -> UnresolvableError:
        return UnresolvableError(Problem(path, message).at(self.grid.where(spec.origin(path))))

    def read(self, spec: RunSpec, path: KeyPath, kind: Any) -> Any:
        """A value that is needed before the run as a whole can be checked."""
        try:
            return None if (value := look_up(spec.config, path)) is None else _adapter(kind).validate_python(value)
        except ValidationError as error:
            raise self.problem(spec, path, next(explain(error, TrainingConfig, value)).message) from None

    def check(self, spec: RunSpec, run: dict[str, Any]) -> TrainingConfig:
        """The run as a config, less its optimizer, which may be waiting for a rule."""
        given = {name: value for name, value in run.items() if name not in ("optimizer", "seed")}
        if (key := repr(given)) not in self._checked:
            try:
                self._checked[key] = TrainingConfig.model_validate(given, context={"folder": self.grid.folder})
            except ValueError as error:
                problems = explain(error, TrainingConfig, given)
                raise UnresolvableError(*(p.at(self.grid.where(spec.origin(p.path))) for p in problems)) from None
        return self._checked[key]

    def vocab_size(self, spec: RunSpec) -> int:
        if (key := repr(spec.config.get("data"))) not in self._vocabularies:
            assert self._runner
            probe = self.check(spec, {"data": spec.config.get("data", {}), "steps": 1, "seq_len": 1})
            try:
                self._vocabularies[key] = vocab_size_of(self._runner.task_spec(probe).columns, probe.model.hidden_size)
            except ValueError as error:
                raise self.problem(spec, ("data",), str(error)) from None
        return self._vocabularies[key]
