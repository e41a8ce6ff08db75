"""How evenly a run's routers use their experts. A load of 1 is an even share of a layer's assignments."""

from typing import Any

from cs_scaling.runner import Columns

IDLE_LOAD = 0.1


def load_columns(loads_LE: Any) -> Columns:
    """Each column is taken from its worst layer."""
    return {
        "expert_load_max": float(loads_LE.max()),
        "expert_load_min": float(loads_LE.min()),
        "idle_experts": float((loads_LE < IDLE_LOAD).mean(axis=1).max()),
    }
