"""The whole job: sweep, fit and report; designs, and what to run next.

`scaling_up.write_grid` and `suggesting.suggest` are not imported here, since they load pandas and a dry run must not.
"""

from cs_scaling.study.sweeping import run_sweep

__all__ = ["run_sweep"]
