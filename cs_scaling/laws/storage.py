"""Reading the JSON file that `Law.save` writes."""

import json
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.io.files import read_text, typed_path
from cs_scaling.io.tables import MAX_BYTES
from cs_scaling.laws.bootstrap import Draws
from cs_scaling.laws.fitting import FORMAT, VERSION, Law
from cs_scaling.laws.forms import make_form
from cs_scaling.laws.screening import Exclusion
from cs_scaling.laws.solver import OBJECTIVES
from cs_scaling.laws.tables.columns import ESSENTIAL


def load_law(path: str | os.PathLike[str], *, function: Callable[..., Any] | None = None) -> Law:
    """Read a law written by `Law.save`. A file holds no code, so a law of your own needs its `function` again."""
    saved = _read(path)
    if saved.get("own_function") and function is None:
        raise InputError(f"{path}: this law is your own, so call load_law(path, function={saved.get('law')}).")
    if function is not None and not saved.get("own_function"):
        raise InputError(f"{path}: only a law of your own takes a function. Call load_law(path).")
    try:
        return _rebuilt(saved, function)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"{type(error).__name__}: {error}"
        other = " Is it the function that was fitted?" if function else ""
        raise InputError(f"{path}: this law is damaged ({cause}).{other} Fit and save it again.") from error


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's content. Its version is checked before anything else, since a newer one may hold anything."""
    text = read_text(typed_path(path), MAX_BYTES)
    try:
        saved = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a saved law, or cut short: {error}. Write one with fit --save.") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT or not isinstance(saved.get("version"), int):
        raise InputError(f"{path}: not a saved law. Write one with fit --save, or with Law.save.")
    if saved["version"] > VERSION:
        raise InputError(
            f"{path}: written by a newer cs_scaling, in format {saved['version']}; this one reads up to {VERSION}. "
            "Upgrade to read it."
        )
    return saved


def _rebuilt(saved: dict[str, Any], function: Callable[..., Any] | None) -> Law:
    coefficients = {name: float(value) for name, value in saved["coefficients"].items()}
    draws = {name: np.array(values, float).reshape(-1) for name, values in saved["resamples"].items()}
    if draws and (draws.keys() != coefficients.keys() or len(set(map(len, draws.values()))) > 1):
        raise ValueError("its resamples do not match its coefficients")
    if saved["objective_name"] not in OBJECTIVES:
        raise ValueError(f"there is no objective {saved['objective_name']!r}")
    runs = pd.DataFrame(saved["runs"], index=np.array(saved["rows"], int) - 1)
    law = Law(
        form=make_form(function or saved["law"], saved["options"]),
        coefficients=coefficients,
        objective=float(saved["objective"]),
        objective_name=saved["objective_name"],
        runs=runs.astype({name: float for name in (*ESSENTIAL, "unique_tokens") if name in runs}),
        excluded=tuple(Exclusion(**exclusion) for exclusion in saved["excluded"]),
        warnings=tuple(saved["warnings"]),
        columns=saved["columns"],
        draws=Draws(draws, int(saved["resampled_units"])),
    )
    if law.form.is_surface and not (law.runs[["params", "tokens", "flops"]] > 0).all(axis=None):
        raise ValueError("a run has no size")
    law.to_dict()  # uses every part, so that damage shows here and not later
    return law
