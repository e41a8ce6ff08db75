"""The report's section on mixtures of experts."""

import pandas as pd

from cs_scaling.io.units import format_count, format_flops
from cs_scaling.plots.experts import plot_expert_loads, plot_experts
from cs_scaling.plots.section import Section
from cs_scaling.report.formatting import REAL_SHAPE, format_loss
from cs_scaling.report.inputs import Analysis, StudyData


def experts(data: StudyData, analysis: Analysis) -> Section | None:
    paragraphs, figures, table = [], [], None
    if (found := analysis.experts) is not None:
        paragraphs.append(
            f"The best run with each number of experts for {format_flops(analysis.budget)} FLOPs, from one forecast "
            f"through all the runs: {found.method}. {found.backtest_in_words} Parameters are those active for a token."
        )
        paragraphs += [REAL_SHAPE] if data.decision else []
        colours = {each: analysis.colours[r.name] for r in analysis.recipes for each in r.runs["experts"].unique()}
        figure = plot_experts(found.runs, found.frontier, colours=colours if len(analysis.recipes) > 1 else None)
        figures.append((figure, "The runs, and the best loss for each budget."))
        table = pd.DataFrame(map(_row, found.predictions.itertuples()))
    if data.expert_loads:
        run_id = max(data.expert_loads, key=lambda run: max(map(max, data.expert_loads[run])))
        paragraphs.append("An expert's load is its share of the validation tokens, over an even share.")
        figures.append((plot_expert_loads(data.expert_loads[run_id]), f"The least even routing, in the run {run_id}."))
    return Section("Experts", paragraphs, figures, table) if figures else None


def _row(run: pd.Series) -> dict[str, str]:
    return {
        "Experts": f"{run.experts:g}",
        "Parameters": format_count(run.params),
        "In all": format_count(run.params_total) if run.params_total > 0 else "",
        "Tokens": format_count(run.tokens),
        "Loss": format_loss(run.loss),
        "90% range": f"{format_loss(run.low)} to {format_loss(run.high)}",
    }
