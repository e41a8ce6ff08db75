"""The whole job: sweep, fit and report; designs, and what to run next."""

from cs_scaling.study.sweeping import run_sweep

__all__ = ["run_sweep"]
