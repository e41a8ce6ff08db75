"""Train a ladder of small runs, fit a scaling law, and forecast the big run.

Each name is imported when it is first used, so making configs loads neither pandas nor JAX.
"""

import importlib.util
from typing import Any

_HOMES = {
    "cs_scaling.errors": ["InputError"],
    "cs_scaling.laws": ["load_runs", "fit", "forecast", "audit", "load_law"],
    "cs_scaling.study": ["run_sweep"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home), name)
    for home in ("schedules", "optimizers", "stages", "data"):
        if importlib.util.find_spec(f"cs_scaling.config.{home}"):
            module = importlib.import_module(f"cs_scaling.config.{home}")
            if hasattr(module, name) and not name.startswith("_"):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
