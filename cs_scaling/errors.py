"""The error that users are meant to read."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Bad input. The message names the file, the place, the cause and the cure; commands exit with status 2."""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid choice, or all of them when none is near."""
    valid = sorted(choices)
    if nearest := difflib.get_close_matches(str(word), valid, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(valid)}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which comes with the {extra!r} extra. "
            f'In a clone of cs_scaling, run: pip install ".[{extra}]"'
        ) from error
