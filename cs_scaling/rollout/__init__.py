"""A discrete-event model of reinforcement learning in which generation and training run on different devices."""

from cs_scaling.config.rollout import RolloutConfig
from cs_scaling.rollout.choosing import best_settings
from cs_scaling.rollout.policies import Response, may_start, take_batch
from cs_scaling.rollout.result import RolloutResult
from cs_scaling.rollout.simulator import DeadlockError, simulate

__all__ = [
    "DeadlockError", "Response", "RolloutConfig", "RolloutResult", "best_settings", "may_start", "simulate",
    "take_batch",
]  # fmt: skip
