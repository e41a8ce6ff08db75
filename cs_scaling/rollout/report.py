"""A rollout sweep's part of the report."""

from collections.abc import Mapping, Sequence

import pandas as pd

from cs_scaling.plots.rollout import plot_lengths, plot_metric, plot_timeline
from cs_scaling.plots.section import Section
from cs_scaling.rollout.choosing import CHOICES, best_settings, circumstances, over_seeds
from cs_scaling.runner import Result

MOST_LINES = 7


def sections(runs: pd.DataFrame, results: Mapping[str, Result]) -> list[Section]:
    runs = runs[runs["run_id"].isin(list(results))]
    if not (runs["status"] == "done").any():
        return []
    settings, varied = over_seeds(runs)
    max_lag, wasted_frac = runs["config.limits.max_lag"].min(), runs["config.limits.wasted_frac"].min()
    best = best_settings(runs, max_lag=max_lag, wasted_frac=wasted_frac)
    leaders = settings[settings["run_id"].isin(best["run_id"])] if len(best) else settings
    leader = leaders.loc[leaders["throughput"].idxmax()]
    found = [
        _best(settings, varied, best, f"a lag of at most {max_lag:g} and at most {wasted_frac:.0%} of work wasted"),
        _timelines(settings, varied, leader, results),
        _throughput(settings, varied, leader),
        _bias(settings, varied, results),
    ]
    return [section for section in found if section is not None]


def _named(setting: pd.Series, fields: Sequence[str]) -> str:
    return ", ".join(f"{name} {setting[name]}"[:60] for name in fields if pd.notna(setting[name]))


def _like(settings: pd.DataFrame, setting: pd.Series, fields: Sequence[str]) -> pd.DataFrame:
    for name in fields:
        settings = settings[settings[name].isna() if pd.isna(setting[name]) else settings[name] == setting[name]]
    return settings


def _best(settings: pd.DataFrame, varied: list[str], best: pd.DataFrame, limits: str) -> Section:
    title = "The best setting"
    if best.empty:
        return Section(title, [f"No setting keeps to {limits}. Add a lower max_staleness, or raise base.limits."])
    top, given = best.loc[best["throughput"].idxmax()], circumstances(settings, varied)
    where = f", at {_named(top, given)}" if given else ""
    paragraphs = [
        f"With {limits}, the fastest setting is {_named(top, [name for name in best if name in CHOICES])}: "
        f"{top['throughput']:.3g} responses per unit of time{where}. These are simulated figures, and means over "
        "seeds; the lag is the worst of any seed. The grid file sets the limits, under base.limits."
    ]
    if given:
        unmet = len(settings.drop_duplicates(given)) - len(best)
        rest = f" For {unmet} more, no setting keeps to the limits." if unmet else ""
        paragraphs.append(f"The table has the best for each {' and '.join(given)}.{rest}")
    if "batch_size" in varied and "train_time" not in varied:
        paragraphs.append("train_time is the same at every batch size here, which favours large batches.")
    return Section(title, paragraphs, table=best.drop(columns="run_id").round({"length_bias": 4}))


def _timelines(settings: pd.DataFrame, varied: list[str], leader: pd.Series, results: Mapping[str, Result]) -> Section:
    """The leader, and for contrast the least stale setting on the same lanes and workload."""
    rivals = _like(settings, leader, [name for name in varied if name not in CHOICES[1:]])
    freshest = rivals.loc[rivals["max_staleness"].idxmin()]
    figures = []
    for setting in {row["run_id"]: row for row in (freshest, leader)}.values():
        kept = results[setting["run_id"]].outcome.details
        responses = pd.DataFrame(kept["responses"])
        figure = plot_timeline(responses.assign(lag=responses["lag"].where(responses["lag"] >= 0)), kept["steps"])
        figure.axes[0].set_xlim(0, kept["until"] or None)
        caption = (
            f"The first steps and {responses['lane'].nunique()} lanes, with "
            f"{_named(setting, varied or ['n_lanes', 'max_staleness'])}. Over the whole run the lanes are busy "
            f"{setting['lane_util']:.0%} of the time, and the trainer {setting['trainer_util']:.0%}."
        )
        figures.append((figure, caption))
    return Section("Lanes and trainer over time", figures=figures)


def _slice(settings: pd.DataFrame, varied: list[str], around: pd.Series, x: str) -> tuple[pd.DataFrame, str]:
    """Settings that make few enough lines against `x`, each with its line's name; and what was held to that end."""
    first = [name for name in ("max_staleness", "drop_stale", "lengths.sigma") if name in varied]
    free = [name for name in dict.fromkeys([*first, *varied]) if name != x]
    held: list[str] = []
    while free and len(settings.drop_duplicates(free)) > MOST_LINES:
        name = free.pop()
        narrowed = _like(settings, around, [name])
        if narrowed[x].nunique() > 1:  # else it moves with x, as a batch that grows with the lanes does
            settings, held = narrowed, [*held, name]
    free = [name for name in free if settings.groupby(x)[name].nunique(dropna=False).max() > 1]
    lines = [_named(setting, free) for _, setting in settings.iterrows()]
    return settings.assign(line=lines), f", at {_named(around, held)}" if held else ""


def _throughput(settings: pd.DataFrame, varied: list[str], leader: pd.Series) -> Section | None:
    figures = []
    for x, words in (("max_staleness", "the staleness allowed"), ("n_lanes", "the number of lanes")):
        if x in varied:
            shown, held = _slice(settings, varied, leader, x)
            figure = plot_metric(shown, x, "throughput")
            figures.append((figure, f"Throughput against {words}{held}."))
    return Section("Throughput", figures=figures) if figures else None


def _bias(settings: pd.DataFrame, varied: list[str], results: Mapping[str, Result]) -> Section:
    title, dropping = "Dropping favours short responses", settings[settings["wasted_frac"] > 0]
    if dropping.empty:
        return Section(title, ["No run dropped a response. To see the effect, add drop_stale: [false, true]."])
    worst = dropping.loc[dropping["length_bias"].idxmin()]
    counts = results[worst["run_id"]].outcome.details["lengths"]
    name = _named(worst, varied or ["max_staleness"])
    figures = [(plot_lengths(**counts), f"Responses by length and fate in one run, with {name}.")]
    if "max_staleness" in varied:
        shown, held = _slice(settings, varied, worst, "max_staleness")
        figure = plot_metric(shown, "max_staleness", "length_bias")
        caption = (
            f"The mean length of trained responses, relative to all that were started{held}. Even without dropping, "
            "long responses are the likelier to be unfinished at the end."
        )
        figures.append((figure, caption))
    paragraph = (
        "A long response sees more versions go by, so it is the likelier to be dropped. The effect is strongest with "
        f"{name}: the mean length of trained responses differs by {worst['length_bias']:+.0%} from that of all that "
        f"were started, and {worst['wasted_frac']:.0%} of generation time is wasted."
    )
    return Section(title, [paragraph], figures)
