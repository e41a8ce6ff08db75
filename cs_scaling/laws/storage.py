"""A fitted law as a JSON file."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.files import read_text, write_atomically
from cs_scaling.laws.bootstrap import Draws
from cs_scaling.laws.forms import make_form
from cs_scaling.laws.forms.custom import Custom
from cs_scaling.laws.law import Law
from cs_scaling.laws.screening import Exclusion
from cs_scaling.laws.tables.read import MAX_BYTES

FORMAT, VERSION = "cs_scaling.law", 1
_KEPT = ("params", "tokens", "flops", "loss", "schedule", "run", "run_id", "warmup_steps")


def save_law(law: Law, path: str | os.PathLike[str]) -> None:
    options = {field.name: getattr(law.form, field.name) for field in dataclasses.fields(law.form)}
    options.pop("function", None)
    kept = [name for name in dict.fromkeys((*law.form.inputs, law.form.output, *_KEPT)) if name in law.runs]
    content = {
        "format": FORMAT,
        "version": VERSION,
        **law.to_dict(),
        "own_function": isinstance(law.form, Custom),
        "options": options,
        "rows": (law.runs.index + 1).tolist(),
        "runs": {name: law.runs[name].tolist() for name in kept},
        "resampled_units": law.draws.units,
        "resamples": {name: values.tolist() for name, values in law.draws.values.items()},
    }
    strict = json.loads(json.dumps(content, default=float), parse_constant=lambda _: None)  # JSON has no NaN
    write_atomically(Path(path), json.dumps(strict, indent=1) + "\n")


def load_law(path: str | os.PathLike[str], function: Callable[..., Any] | None = None) -> Law:
    """Read a law written by `Law.save`. A file holds no code, so a law of your own needs its `function` again."""
    text = read_text(Path(path), MAX_BYTES)
    try:
        saved = json.loads(text)
        if saved["format"] != FORMAT:
            raise KeyError("format")
        if saved["version"] > VERSION:
            raise InputError(f"{path}: written by a newer cs_scaling (format {saved['version']}). Upgrade to read it.")
        if saved["own_function"] != (function is not None):
            cure = f"load_law(path, function={saved['law']})" if function is None else "load_law(path)"
            raise InputError(f"{path}: only a law of your own takes a function, and it needs one. Call {cure}.")
        law = Law(
            make_form(function or saved["law"], saved["options"]),
            {name: float(value) for name, value in saved["coefficients"].items()},
            float(saved["objective"]),
            saved["objective_name"],
            pd.DataFrame(saved["runs"], index=np.array(saved["rows"], int) - 1),
            tuple(Exclusion(**exclusion) for exclusion in saved["excluded"]),
            tuple(saved["warnings"]),
            saved["columns"],
            Draws({name: np.array(v, float) for name, v in saved["resamples"].items()}, int(saved["resampled_units"])),
        )
        law.to_dict()  # uses every part, so that damage shows here and not later
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: not a saved law, or damaged ({error!r}). Write it again with --save.") from error
    return law
