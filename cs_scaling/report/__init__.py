"""The HTML report. Importing this loads neither pandas nor matplotlib, so that a finished sweep reruns quickly."""

from cs_scaling.report.record import Expected as Expected
from cs_scaling.report.record import Summary as Summary
from cs_scaling.report.record import record_forecast as record_forecast
from cs_scaling.report.writing import REPORT as REPORT
from cs_scaling.report.writing import load_curves, write_report
from cs_scaling.report.writing import write_sweep_report as write_sweep_report

__all__ = ["load_curves", "write_report"]  # the others are for `study`, and take its internal records
