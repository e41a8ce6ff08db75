"""Score `forecast` on 12 published studies from 7 sources, at 10, 30 and 100 times the compute of the runs it sees.

    python -m experiments.forecast_benchmark

The shipped constants were chosen with every study in view. So the headline figures choose them again for each source,
from the other sources alone: the prior, how runs are weighted, and what the ranges assume.
"""

import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cs_scaling.laws import Forecast, fit, forecast, load_runs
from cs_scaling.laws.allocation import CostModel, FlopCount
from cs_scaling.laws.ensemble import EnsembleConfig, Fold, backtest_members, build_ensemble, log_errors
from cs_scaling.laws.forecasting import default_config
from cs_scaling.laws.forms.surfaces import Coupled
from cs_scaling.laws.members import Member
from cs_scaling.laws.prior import Landmarks, Prior
from cs_scaling.laws.screening import TooFewRunsError, loss_runs, without_diverged
from cs_scaling.laws.trends import off_trend_runs
from cs_scaling.study.isoflops import isoflop_curves
from experiments.published import studies_folder

REACHES, LEAST_RUNS = (10, 30, 100), 5
SHIPPED = EnsembleConfig()
EMPHASES, TRUSTS = (0.5, 0.75, 1.0), (3.0, 6.0, 12.0)
LEAST_DRIFTS = (0.006, 0.008, 0.01)
"""These studies would allow less, but few of them are clean enough to show how the form of a law fails."""
SIZE_DRIFTS = tuple(step / 40 for step in range(1, 9))


@dataclass(eq=False)
class Case:
    """The runs that a method may see, with no trace of the study's name, and those that it is tested on."""

    study: str
    reach: float
    seen: pd.DataFrame
    hidden: pd.DataFrame
    tested: dict = field(default_factory=dict)

    @property
    def source(self):
        return self.study.split("_")[0]

    @cached_property
    def rows(self):
        return without_diverged(loss_runs(self.seen)).rows

    @cached_property
    def off_trend(self):
        return off_trend_runs(self.rows)

    @cached_property
    def without_prior(self):
        """The usual method, with the fits and the backtest of all its members but the last."""
        usual = default_config(self.rows)
        free = usual.members[:-1]
        return usual, [member.fit(self.rows) for member in free], backtest_members(self.rows, free)

    def with_member(self, fold, member):
        known = self.rows.drop(fold.hidden.index)
        own = Fold.of([member.fit(known)], known, fold.hidden)
        return replace(fold, errors=np.vstack([fold.errors, own.errors]), variances=[*fold.variances, *own.variances])

    def ensemble(self, member, **constants):
        """The forecaster's ensemble with this member for its last one."""
        usual, fits, folds = self.without_prior
        if (key := (member.emphasis, member.prior)) not in self.tested:
            self.tested[key] = member.fit(self.rows), [self.with_member(fold, member) for fold in folds]
        last, folds = self.tested[key]
        return build_ensemble(self.rows, replace(usual, **constants), [*fits, last], folds).doubting(self.off_trend)

    def forecast(self, ensemble):
        return Forecast(ensemble, pd.DataFrame(), pd.DataFrame(), (), (), {}, CostModel(FlopCount.of(self.rows)))

    def predictions(self, ensemble):
        return self.forecast(ensemble).predict(self.hidden["params"], self.hidden["tokens"])

    def score(self, ensemble):
        table, observed = self.predictions(ensemble), self.hidden["loss"].to_numpy()
        return {
            "error": np.abs(table["loss"] / observed - 1).mean(),
            "bias": (table["loss"] / observed - 1).mean(),
            "inside": ((table["low"] <= observed) & (observed <= table["high"])).mean(),
            "half_width": ((table["high"] - table["low"]) / 2 / table["loss"]).mean(),
        }

    def score_size(self, ensemble):
        """`hidden` is an observed optimum."""
        best, observed = self.forecast(ensemble).allocate(self.hidden["flops"].item()), self.hidden["params"].item()
        low, high = best.params_interval
        return {"off_by": np.exp(abs(np.log(best.params / observed))), "inside": low <= observed <= high,
                "factor": high / best.params}  # fmt: skip

    def splits_budgets(self):
        return self.forecast(self.ensemble(SHIPPED.members[-1])).frontier(1e30).notna().all(axis=None)

    @cached_property
    def standard_error(self):
        try:
            law = fit(self.seen, resamples=0)
        except TooFewRunsError:
            return np.nan
        predicted = law.predict(params=self.hidden["params"], tokens=self.hidden["tokens"])
        return np.abs(predicted / self.hidden["loss"] - 1).mean()


def read_studies(folder):
    runs = load_runs(folder / "forecast_benchmark.csv")
    return {study: rows.drop(columns="study") for study, rows in runs.groupby("study")}


def loss_cases(studies, reaches=REACHES):
    """At 10 times, every run that is not fitted is scored. Further out, those within a factor of 2 of the largest."""
    for reach, (study, runs) in itertools.product(reaches, studies.items()):
        share, runs, fitted = runs["flops"] / runs["flops"].max(), runs.drop(columns="split"), runs["split"] == "fit"
        seen, hidden = (fitted, ~fitted) if reach == 10 else (share <= 1 / reach, share >= 0.5)
        if seen.sum() >= LEAST_RUNS:
            yield Case(study, reach, runs[seen], runs[hidden])


def size_cases(studies):
    """For each study that brackets a best size: its largest such budget, from the runs that are so much smaller."""
    for study, runs in studies.items():
        runs = runs.drop(columns="split")
        curves = isoflop_curves(loss_runs(runs).rows)
        for reach in REACHES if curves and len(curves.minima) else ():
            optimum = curves.minima.nlargest(1, "flops")
            case = Case(study, reach, runs[runs["flops"] <= 1.01 * optimum["flops"].item() / reach], optimum)
            if len(case.seen) >= LEAST_RUNS and case.splits_budgets():
                yield case


def traits_by_source(studies):
    """The log traits of coupled fits to whole studies, under next to no prior. A source's studies count as one."""
    vague, traits = Member(Coupled(), np.median(EMPHASES), prior=Prior(spread=(3.0,) * 4, trust=np.inf)), {}
    for study, runs in studies.items():
        rows = without_diverged(loss_runs(runs.drop(columns="split"))).rows
        traits[study] = Landmarks.of(rows).traits(vague.fit(rows).coefficients)[:-1]
    return pd.DataFrame(traits).T.groupby(lambda study: study.split("_")[0]).mean()


def choose_member(traits, cases):
    """The prior from these sources' traits, with the weighting that forecasts their studies best."""
    centre, spread = tuple(np.exp(traits.median())), tuple(traits.std())
    members = [
        replace(SHIPPED.members[-1], emphasis=emphasis, prior=Prior(centre, spread, trust))
        for emphasis, trust in itertools.product(EMPHASES, TRUSTS)
    ]

    def error(member, case):
        return np.abs(log_errors([member.fit(case.rows)], case.hidden)).mean() / np.log(case.reach)

    return min(members, key=lambda member: np.mean([error(member, case) for case in cases]))


def least_that_holds(values, inside):
    """The least of these constants under which nine in ten are inside their range."""
    return next((value for value in values if inside(value) >= 0.9), values[-1])


def choose_constants(traits, losses, sizes):
    member = choose_member(traits, losses)

    def losses_inside(drift):
        """With this drift for every study, as if each had a flawless backtest."""
        return np.mean(
            [case.score(replace(case.ensemble(member, least_drift=drift), seen_drift=0))["inside"] for case in losses]
        )

    def sizes_inside(drift):
        return np.mean([case.score_size(case.ensemble(member, size_drift=drift))["inside"] for case in sizes])

    drifts = least_that_holds(LEAST_DRIFTS, losses_inside), least_that_holds(SIZE_DRIFTS, sizes_inside)
    return member, dict(zip(("least_drift", "size_drift"), drifts, strict=True))


def large_runs(folder):
    """The largest published runs, from their own studies' ladders."""
    olmo = load_runs(folder / "olmo_ladder.csv")
    yield Case("olmo", 0, olmo[olmo["params"] < 2e9], olmo[olmo["params"] > 2e9])
    overtraining = load_runs(folder / "overtraining.csv")
    for group, runs in overtraining.groupby("group"):
        for below in (2e9, 1e9):
            yield Case(f"overtraining_{group}", 0, runs[runs["params"] < below], runs[runs["params"] > 6e9])


def repeated_data(folder):
    """Muennighoff et al.'s runs of many epochs, from those of up to 1.5."""
    runs = load_runs(folder / "data_constrained.csv")
    epochs = runs["tokens"] / runs["unique_tokens"]
    for least, most in ((4, 16), (16, 64)):
        hidden = runs[epochs.between(least, most, inclusive="right")]
        table, observed = forecast(runs[epochs <= 1.5], hidden).predictions, hidden["loss"].to_numpy()
        inside = (table["low"] <= observed) & (observed <= table["high"])
        yield {"epochs": most, "error": np.abs(table["loss"] / observed - 1).mean(), "inside": inside.mean()}


def scores(cases, method, score=Case.score):
    """`method` gives a source's member and constants."""
    rows = []
    for case in cases:
        member, constants = method(case.source)
        rows.append({"reach": case.reach, "study": case.study, **score(case, case.ensemble(member, **constants))})
    return pd.DataFrame(rows).set_index(["reach", "study"]).astype(float)


def shipped(source):
    return SHIPPED.members[-1], {}


def overall(table):
    medians = ("half_width", "off_by", "factor")
    summary = table.groupby("reach").agg({name: "median" if name in medians else "mean" for name in table.columns})
    return summary.assign(studies=table.groupby("reach").size())


def one_by_one(cases, method):
    for case in cases:
        member, constants = method(case.source)
        table = case.predictions(case.ensemble(member, **constants))
        observed = case.hidden["loss"].to_numpy()
        yield table.assign(study=case.study, observed=observed, error=table["loss"] / observed - 1)


def show(title, table, number="{:.2%}"):
    print(f"\n{title}\n{table.to_string(float_format=number.format)}", flush=True)


def main():
    studies = read_studies(folder := studies_folder())
    losses, sizes, traits = list(loss_cases(studies)), list(size_cases(studies)), traits_by_source(studies)
    chosen = {}
    for source in [*traits.index, "no source"]:
        others = ([case for case in cases if case.source != source] for cases in (losses, sizes))
        member, constants = chosen[source] = choose_constants(traits.drop(source, errors="ignore"), *others)
        centre, spread = np.round([member.prior.centre, member.prior.spread], 3)
        print(f"Without {source}:", centre, spread, member.emphasis, member.prior.trust, constants, flush=True)
    standard = [case.standard_error for case in losses]
    for title, method in (("Each source left out", chosen.get), ("As shipped", shipped)):
        of_loss, of_size = scores(losses, method).assign(standard=standard), scores(sizes, method, Case.score_size)
        show(f"{title}: the loss", of_loss)
        show("Overall", overall(of_loss))
        show(f"{title}: the best size", of_size, "{:.2f}")
        show("Overall", overall(of_size), "{:.2f}")
        show(f"{title}: large runs", pd.concat(one_by_one(large_runs(folder), method)), "{:.4g}")
    show("As shipped: repeated data", pd.DataFrame(repeated_data(folder)))


if __name__ == "__main__":
    main()
