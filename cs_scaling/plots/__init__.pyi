from .budgets import plot_allocation, plot_expectation, plot_frontiers, plot_isoflop, plot_multipliers
from .experts import plot_expert_loads, plot_experts
from .laws import plot_backtest, plot_frontier, plot_residuals
from .mixtures import plot_mixtures
from .rollout import plot_timeline
from .runs import plot_loss_curves, plot_sensitivity
from .schedules import plot_schedule
from .scores import plot_score

__all__ = [
    "plot_allocation", "plot_backtest", "plot_expectation", "plot_expert_loads", "plot_experts", "plot_frontier",
    "plot_frontiers", "plot_isoflop", "plot_loss_curves", "plot_mixtures", "plot_multipliers", "plot_residuals",
    "plot_schedule", "plot_score", "plot_sensitivity", "plot_timeline",
]  # fmt: skip
