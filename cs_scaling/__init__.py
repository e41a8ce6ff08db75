"""Train a ladder of small runs, fit a scaling law, and forecast the big run.

Each name is imported when it is first used, so making configs loads neither pandas nor JAX.
"""

import importlib
from typing import Any

_HOMES = {
    "config.data": ["DataConfig", "Mixture", "PythonSource", "TextFiles", "TokenFiles", "TrainedBPE",
                    "ValidationSet", "WeightedSource"],
    "config.execution": ["Execution", "Keep", "Mesh"],
    "config.models": ["LogitCap", "ModelConfig", "TransformerConfig"],
    "config.optimizers": ["AdafactorConfig", "AdamWConfig", "AnvilConfig", "GroupedOptimizerConfig", "LionConfig",
                          "MuonConfig", "Optimizer", "OptimizerConfig", "ParamGroup", "RMSpropConfig", "SGDConfig",
                          "register_optimizer"],
    "config.parameters": ["ParamInfo"],
    "config.schedules": ["InverseSqrt", "Schedule", "ScheduleConfig", "WarmupCosineDecay", "WarmupDecay",
                         "WarmupStableDecay", "register_schedule"],
    "config.stages": ["MomentumRamp", "Stage", "StagedSchedule"],
    "config.training": ["Divergence", "TrainerConfig", "TrainingConfig"],
    "errors": ["InputError"],
    "laws": ["audit", "fit", "forecast", "load_law", "load_runs"],
    "study": ["run_sweep"],
}  # fmt: skip
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
