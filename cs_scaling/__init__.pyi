from .config.benchmarks import Benchmark
from .config.data import (
    DataConfig,
    Mixture,
    PythonSource,
    TextFiles,
    TokenFiles,
    TrainedBPE,
    ValidationSet,
    WeightedSource,
)
from .config.design import (
    DesignConfig,
    ExpectedCurve,
    IsoFlopDesign,
    LadderDesign,
    MixtureDesign,
    PowerFactor,
    RecordedForecast,
    ScalingRule,
    Target,
    TuningConfig,
)
from .config.execution import ExecutionConfig, KeepConfig, MeshConfig, SlurmConfig, WandbConfig
from .config.families import Proportions
from .config.init_from import InitFrom
from .config.models import Model, register_model
from .config.optimizers import (
    AdafactorConfig,
    AdamWConfig,
    AnvilConfig,
    GroupedOptimizerConfig,
    LionConfig,
    MuonConfig,
    Optimizer,
    OptimizerConfig,
    ParamGroup,
    RMSpropConfig,
    SGDConfig,
    register_optimizer,
)
from .config.rollout import ArrayLengths, FileLengths, LengthsConfig, LognormalLengths, RolloutConfig, RolloutLimits
from .config.rope import RopeScaling
from .config.schedules import (
    InverseSqrt,
    Schedule,
    ScheduleConfig,
    WarmupCosineDecay,
    WarmupDecay,
    WarmupStableDecay,
    register_schedule,
)
from .config.stages import MomentumRamp, Stage, StagedSchedule
from .config.training import DivergenceConfig, TrainerConfig, TrainingConfig
from .config.transformer import LogitCap, ModelConfig, TransformerConfig
from .errors import InputError
from .laws import NoBestSizeError, TooFewRunsError, audit, compare, fit, forecast, load_law, load_runs
from .models.options import ForwardOptions
from .optim.param_info import ParamInfo
from .study import (
    MUON_WSD,
    collect_garbage,
    diff_runs,
    doctor,
    evaluate,
    export_run,
    list_runs,
    load_curves,
    merge_stores,
    mix,
    plan,
    remove_runs,
    run_sweep,
    show_run,
    suggest,
    write_grid,
    write_report,
)
from .tasks.climate.config import ClimateConfig, ClimateDataConfig, ClimateFiles, CnnLstmConfig, SyntheticClimate
from .tasks.climate.emulator import load_emulator
from .tasks.language.model_check import check_model

__version__: str
__all__ = [
    "MUON_WSD", "AdafactorConfig", "AdamWConfig", "AnvilConfig", "ArrayLengths", "Benchmark", "ClimateConfig",
    "ClimateDataConfig", "ClimateFiles", "CnnLstmConfig", "DataConfig", "DesignConfig", "DivergenceConfig",
    "ExecutionConfig", "ExpectedCurve", "FileLengths", "ForwardOptions", "GroupedOptimizerConfig", "InitFrom",
    "InputError", "InverseSqrt", "IsoFlopDesign", "KeepConfig", "LadderDesign", "LengthsConfig", "LionConfig",
    "LogitCap", "LognormalLengths", "MeshConfig", "Mixture", "MixtureDesign", "Model", "ModelConfig", "MomentumRamp",
    "MuonConfig", "NoBestSizeError", "Optimizer", "OptimizerConfig", "ParamGroup", "ParamInfo", "PowerFactor",
    "Proportions", "PythonSource", "RMSpropConfig", "RecordedForecast", "RolloutConfig", "RolloutLimits", "RopeScaling",
    "SGDConfig", "ScalingRule", "Schedule", "ScheduleConfig", "SlurmConfig", "Stage", "StagedSchedule",
    "SyntheticClimate", "Target", "TextFiles", "TokenFiles", "TooFewRunsError", "TrainedBPE", "TrainerConfig",
    "TrainingConfig", "TransformerConfig", "TuningConfig", "ValidationSet", "WandbConfig", "WarmupCosineDecay",
    "WarmupDecay", "WarmupStableDecay", "WeightedSource", "audit", "check_model", "collect_garbage", "compare",
    "diff_runs", "doctor", "evaluate", "export_run", "fit", "forecast", "list_runs", "load_curves", "load_emulator",
    "load_law", "load_runs", "merge_stores", "mix", "plan", "register_model", "register_optimizer", "register_schedule",
    "remove_runs", "run_sweep", "show_run", "suggest", "write_grid", "write_report",
]  # fmt: skip
