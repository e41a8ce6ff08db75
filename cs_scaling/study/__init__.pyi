from .big_run import BigRun
from .diagnosis import Diagnosis, doctor
from .evaluating import evaluate
from .export import ExportedRun, export_run
from .inventory import collect_garbage, diff_runs, list_runs, merge_stores, remove_runs, show_run
from .mixing import mix
from .planning import PlannedStudy, plan
from .recipe import MUON_WSD, Recipe
from .reporting import load_curves, write_report
from .scaling_up import write_grid
from .study import run_sweep
from .suggesting import Suggestion, suggest

__all__ = [
    "MUON_WSD", "BigRun", "Diagnosis", "ExportedRun", "PlannedStudy", "Recipe", "Suggestion", "collect_garbage",
    "diff_runs", "doctor", "evaluate", "export_run", "list_runs", "load_curves", "merge_stores", "mix", "plan",
    "remove_runs", "run_sweep", "show_run", "suggest", "write_grid", "write_report",
]  # fmt: skip
