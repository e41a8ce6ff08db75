"""The optax transformations that optax lacks, and the routing of parameters by role."""

from cs_scaling.optim.scheduled import ScheduledState, restore_groups

__all__ = ["ScheduledState", "restore_groups"]
