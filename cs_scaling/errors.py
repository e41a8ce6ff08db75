"""The error that users are meant to read."""

import difflib
import importlib
import re
import shlex
import sys
import unicodedata
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Bad input. The message names the file, the place, the cause and the cure; commands exit with status 2."""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid choice, or all of them when none is near."""
    valid = sorted(choices)
    plain = unicodedata.normalize("NFKC", str(word)).casefold()
    if nearest := [name for name in valid if name == plain] or difflib.get_close_matches(str(word), valid, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(valid)}."


def last_error(log: str) -> str:
    """Of what another process printed, the line that names its last exception, or else the last line."""
    lines = log.strip().splitlines() or ["no message"]
    return next((line for line in reversed(lines) if re.match(r"[\w.]*(Error|Exception): ", line)), lines[-1])[:1000]


def how_to_install(extra: str) -> str:
    """This Python's own pip finds cs_scaling installed, whether from a clone, a wheel or a URL, and adds the rest."""
    return f'Run: {shlex.quote(sys.executable)} -m pip install "cs-scaling[{extra}]"'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module.partition('.')[0]}, which comes with the {extra!r} extra. {how_to_install(extra)}"
        ) from error
