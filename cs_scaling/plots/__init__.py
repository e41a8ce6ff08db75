"""Matplotlib figures from plain tables. Each is imported when it is first used, since matplotlib is slow to load."""

import importlib
from typing import Any

_HOMES = {
    "budgets": ["plot_allocation", "plot_expectation", "plot_frontiers", "plot_isoflop"],
    "compare": ["plot_multipliers"],
    "laws": ["plot_backtest", "plot_curve", "plot_frontier", "plot_residuals"],
    "runs": ["plot_loss_curves", "plot_sensitivity"],
    "schedules": ["plot_schedule"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
