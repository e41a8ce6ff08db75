"""The HTML report. Importing this loads neither pandas nor matplotlib, so that a finished sweep reruns quickly."""

from cs_scaling.report.record import Expected
from cs_scaling.report.writing import load_curves, write_report, write_sweep_report

__all__ = ["Expected", "load_curves", "write_report", "write_sweep_report"]
