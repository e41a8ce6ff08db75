"""Every optimizer config. Importing this module registers the built-in kinds."""

from cs_scaling.config.elementwise import AdafactorConfig, AdamWConfig, LionConfig, RMSpropConfig, SGDConfig
from cs_scaling.config.groups import GroupedOptimizerConfig, ParamGroup
from cs_scaling.config.optimizer_base import Optimizer, OptimizerConfig, optimizer_kinds, register_optimizer
from cs_scaling.config.orthogonal import AnvilConfig, MuonConfig

__all__ = [
    "AdafactorConfig",
    "AdamWConfig",
    "AnvilConfig",
    "GroupedOptimizerConfig",
    "LionConfig",
    "MuonConfig",
    "Optimizer",
    "OptimizerConfig",
    "ParamGroup",
    "RMSpropConfig",
    "SGDConfig",
    "optimizer_kinds",
    "register_optimizer",
]
