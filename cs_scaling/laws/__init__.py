"""From a table of runs to laws, forecasts and an audit. Nothing here needs JAX, or knows about training."""

from cs_scaling.laws.allocation import Allocation
from cs_scaling.laws.auditing import Audit, Finding, audit
from cs_scaling.laws.comparing import Comparison, compare
from cs_scaling.laws.fitting import Law, fit
from cs_scaling.laws.forecast_result import Forecast
from cs_scaling.laws.forecasting import forecast
from cs_scaling.laws.screening import Exclusion, TooFewRunsError
from cs_scaling.laws.storage import load_law
from cs_scaling.laws.tables.runs import load_runs
from cs_scaling.laws.trends import NoBestSizeError

__all__ = [
    "Allocation", "Audit", "Comparison", "Exclusion", "Finding", "Forecast", "Law", "NoBestSizeError",
    "TooFewRunsError", "audit", "compare", "fit", "forecast", "load_law", "load_runs",
]  # fmt: skip
