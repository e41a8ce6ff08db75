"""Which rows a law is fitted to, and why the others are left out."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from cs_scaling.errors import InputError
from cs_scaling.io.decimals import to_numbers
from cs_scaling.laws.grouping import outperformed, replicate_groups, tuning_groups
from cs_scaling.laws.recipes import REPLICATE, find_recipes, mixed_recipes
from cs_scaling.laws.tables.runs import DERIVED, is_sweep, origin, require
from cs_scaling.laws.tables.values import label_key

_FINISHED = re.compile(
    r"\W*(done|finish(ed)?|completed?|succe(ss(ful)?|eded)|ok(ay)?|converged|early.?stop(ped)?|pass(ed)?|trained)\W*"
    r"|[✓✔✅]\ufe0f?"
)
_UNFINISHED = re.compile(
    r"fail|crash|kill|diverg|running|pending|queue|cancel|error|preempt|time.?out|oom|nan|abort|stop|interrupt|progress"
)


class TooFewRunsError(InputError):
    """The table is sound, but holds too little to fit this law. The message says which runs to add."""


@dataclass(frozen=True)
class Exclusion:
    """A row that was left out, counted from 1 below the header."""

    row: int
    reason: str


@dataclass(frozen=True)
class Selection:
    """The rows in use, the rows left out, and what the user should be told."""

    rows: pd.DataFrame
    excluded: tuple[Exclusion, ...] = ()
    warnings: tuple[str, ...] = ()

    def without(self, unwanted: np.ndarray | pd.Series, reason: str) -> "Selection":
        unwanted = np.asarray(unwanted, dtype=bool)
        if not unwanted.any():
            return self
        added = (Exclusion(int(index) + 1, reason) for index in self.rows.index[unwanted])
        excluded = sorted((*self.excluded, *added), key=lambda exclusion: exclusion.row)
        return replace(self, rows=self.rows[~unwanted], excluded=tuple(excluded))

    def warn(self, warning: str | None) -> "Selection":
        return replace(self, warnings=(*self.warnings, warning)) if warning else self

    def reasons(self, limit: int | None = None) -> str:
        """Why rows are left out, the commonest reason first."""
        counts = Counter(exclusion.reason for exclusion in self.excluded).most_common(limit)
        return "; ".join(f"{count} because {reason}" for reason, count in counts)

    @contextmanager
    def explaining_exclusions(self) -> Iterator[None]:
        """Make a refusal for too few runs also say which rows were left out."""
        try:
            yield
        except TooFewRunsError as error:
            if not self.excluded:
                raise
            raise TooFewRunsError(f"{str(error).removesuffix('.')}. Rows left out: {self.reasons(3)}.") from None


def list_rows(numbers: Sequence[int] | pd.Index, limit: int = 8) -> str:
    """`row 3`, or `rows 3, 5 and 12 more`."""
    shown = ", ".join(str(number) for number in numbers[:limit])
    more = f" and {len(numbers) - limit} more" if len(numbers) > limit else ""
    return f"row{'s' if len(numbers) > 1 else ''} {shown}{more}"


def usable(runs: pd.DataFrame, positive: Sequence[str], finite: Sequence[str] = ()) -> Selection:
    """The finished runs that have a number in each of these columns."""
    names = list(dict.fromkeys((*positive, *finite)))
    require(runs, names)
    source = origin(runs).source
    numbers = {
        name: to_numbers(runs[name], f"{source}, column {name!r}") for name in names if runs[name].dtype != float
    }
    skipped = tuple(Exclusion(*row) for row in origin(runs).skipped)
    selection = _with_finished_status(Selection(runs.assign(**numbers), skipped, tuple(origin(runs).notes)))
    already = len(selection.excluded)
    for name in names:
        example = f" (such as {cell!r})" if (cell := origin(runs).unreadable.get(name)) else ""
        selection = selection.without(selection.rows[name].isna(), f"{name} is blank or not a number{example}")
        selection = selection.without(np.isinf(selection.rows[name]), f"{name} is infinite")
        if name in positive:
            selection = selection.without(selection.rows[name] <= 0, f"{name} is zero or negative")
            extreme = ~selection.rows[name].between(1e-60, 1e60)
            selection = selection.without(extreme, f"{name} is too large or too small to be real")
    if lost := len(selection.excluded) - already:
        selection = selection.warn(f"{lost} of {len(runs)} rows lack a usable number, and are left out.")
    return _without_copies(selection, names)


def _with_finished_status(selection: Selection) -> Selection:
    runs, unknown = selection.rows, []
    for status in runs["status"].dropna().unique() if "status" in runs else ():
        if not _FINISHED.fullmatch(label_key(status)):
            selection = selection.without(selection.rows["status"] == status, f"status is {status}")
            unknown += [] if _UNFINISHED.search(label_key(status)) or is_sweep(runs) else [status[:40]]
    if not unknown:
        return selection
    return selection.warn(
        f"Rows whose status is {' or '.join(map(repr, unknown[:5]))} are left out. "
        "If those runs finished, write their status as done, or rename the column."
    )


def _without_copies(selection: Selection, names: Sequence[str]) -> Selection:
    """Count once the rows that are equal in every column and name their run. Warn of those that name none.

    Two seeds may round to one loss. So equal rows are copies only where they outnumber those that differ in one value.
    """
    rows = selection.rows
    if not rows.duplicated(list(names)).any() or not (copies := rows.duplicated()).any():
        return selection
    if any(rows.drop(columns=name).duplicated().sum() > 2 * copies.sum() for name in names if rows.shape[1] > 1):
        return selection
    listed = list_rows(rows.index[copies] + 1)
    if not any(name in ("run", "run_id", "trunk_id") or REPLICATE.search(name) for name in rows.columns):
        return selection.warn(
            f"The table has duplicates of earlier rows in {listed}. Each counts as a run of its own, so the "
            "intervals are too narrow unless they are separate runs. Remove them, or give each run a name or a seed."
        )
    return selection.without(copies, "the row is a duplicate of an earlier one").warn(
        f"The table has duplicates of earlier rows in {listed}. Each run is counted once."
    )


def finished_runs(runs: pd.DataFrame, also: Sequence[str] = ()) -> Selection:
    """The runs with a size, a length and a believable loss."""
    selection = usable(runs, ("loss", "params", "tokens", "flops", *also))
    selection = _apart_from_continued(selection)
    # A failed run shows as a tenfold gap in the upper half of the sorted losses.
    losses = np.sort(selection.rows["loss"].to_numpy())
    upper = losses[(len(losses) - 1) // 2 :]
    if len(gaps := np.flatnonzero(upper[1:] > 10 * upper[:-1])):
        reason = "loss is over 10 times that of any ordinary run, so the run seems to have failed"
        selection = selection.without(selection.rows["loss"] > upper[gaps[0]], reason)
    return selection


def _apart_from_continued(selection: Selection) -> Selection:
    """A continued run's `tokens` are only its own, so it lies on no law of fresh runs."""
    rows = selection.rows
    if not {"parent", "tokens_total"} <= set(rows.columns) or not (is_continued := rows["tokens_total"].notna()).any():
        return selection
    totals = "To count their ancestors' too, give --column tokens=tokens_total --column flops=flops_total."
    if is_continued.all():
        return selection.warn(f"These runs continue others, and their tokens and FLOPs are only their own. {totals}")
    return selection.without(is_continued, "it continues another run").warn(
        f"Runs that continue others are left out, in {list_rows(rows.index[is_continued] + 1)}. To fit those instead, "
        'give --where "tokens_total > 0".'
    )


def best_tuned(selection: Selection) -> Selection:
    """For each (N, D), the rate and batch size with the lowest mean loss, with all of its seeds."""
    rows = selection.rows
    if rows.empty or not (worse := outperformed(rows)).any():
        return selection
    pair = tuning_groups(rows)
    return selection.without(worse, "another rate or batch size did better at this size and length").warn(
        f"The table holds several rates or batch sizes for {len(set(pair[worse]))} of its {pair.max() + 1} (N, D) "
        f"pairs. The best of each is used, which leaves out {worse.sum()} rows."
    )


def loss_runs(runs: pd.DataFrame, also: Sequence[str] = ()) -> Selection:
    """The rows for a law of the loss in N and D."""
    finished = finished_runs(runs, also)
    selection = best_tuned(finished)
    rows = selection.rows
    distinct = rows.drop_duplicates()  # `usable` has warned of the others
    for warning in (
        missing_units(rows),
        flops_mismatch(rows),
        repeated_losses(distinct),
        mixed_recipes(finished.rows, also),
    ):
        selection = selection.warn(warning)
    return selection


def seem_diverged(rows: pd.DataFrame) -> np.ndarray:
    """Runs whose loss is half as high again as is typical of the runs with no more parameters and no more tokens."""
    params, tokens, loss = (rows[name].to_numpy() for name in ("params", "tokens", "loss"))
    others = np.argsort(loss)[:: 1 + len(rows) // 300]  # an even sample, where there are many
    suspects, diverged = np.flatnonzero(loss > 1.5 * loss.min(initial=np.inf)), np.zeros(len(rows), bool)
    for some in np.array_split(suspects, 1 + len(suspects) // 1000):
        own = some[:, None]
        smaller = (params[own] >= params[others]) & (tokens[own] >= tokens[others]) & (own != others)
        diverged[some] = (smaller & (loss[own] > 1.5 * loss[others])).sum(axis=1) > smaller.sum(axis=1) / 2
    return diverged


def without_diverged(selection: Selection) -> Selection:
    if not (diverged := seem_diverged(selection.rows)).any():
        return selection
    listed = list_rows(selection.rows.index[diverged] + 1)
    selection = selection.without(diverged, "loss is far above that of smaller runs, so the run seems to have failed")
    return selection.warn(f"The loss in {listed} is far above that of smaller runs, and is left out.")


def missing_units(rows: pd.DataFrame) -> str | None:
    """A warning where an outside table's counts are so small or so large that a unit must be missing or wrong."""
    if rows.empty or is_sweep(rows):
        return None
    for name, other, least_ratio, most in (("params", "tokens", 1e-4, 5e12), ("tokens", "params", 0.05, 1e15)):
        counts = rows[name]
        span = f"{counts.min():.4g} to {counts.max():.4g}"
        derived = origin(rows).columns.get(name) == DERIVED[name]
        example = "flops (PFLOPs)" if derived else f"{name} (M)"
        dwarfed = counts.median() < (1e6 if name == "params" else 1e7) and (counts / rows[other]).median() < least_ratio
        if counts.median() < 2000 or dwarfed:
            return (
                f"{name} is only {span}. If the table counts in millions or billions, budgets and allocations are "
                f'wrong: give the unit in the header, as in "{example}".'
            )
        if counts.min() < 1000 and (counts < 1000).sum() == (counts < 1e6).sum():
            return f"{name} is {span}, with none between 1,000 and 1M. Do the small ones lack a unit, as in 125M?"
        if counts.median() > most and not derived:
            return f"{name} is {span}. If the cells hold whole counts, remove the unit from the header."
    return None


def repeated_losses(rows: pd.DataFrame) -> str | None:
    """A warning where most replicates have the very loss of another, as when two exports of one study are joined."""
    if is_sweep(rows) or not rows.duplicated(["params", "tokens", "loss"]).any():
        return None
    seeds = rows[[name for name in rows.columns if REPLICATE.search(name)]]
    alike = seeds.assign(_tuning=replicate_groups(rows), _recipe=find_recipes(rows)[1])
    repeated = alike.assign(_loss=rows["loss"]).duplicated()
    if repeated.sum() < 3 or 2 * repeated.sum() < alike.duplicated().sum():
        return None
    return (
        f"The size, length and loss in {list_rows(rows.index[repeated] + 1)} are those of earlier rows. If they are "
        "duplicates of the same runs, the intervals are too narrow: remove them."
    )


def flops_mismatch(rows: pd.DataFrame) -> str | None:
    """A warning where an outside table's FLOPs are far from 6·N·D. A sweep's own are exact, so need none."""
    ratio = rows["flops"] / (6 * rows["params"] * rows["tokens"])
    far = ~ratio.between(1 / 1.5, 1.5)
    if not far.any() or is_sweep(rows):
        return None
    times = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (ratio[far].min(), ratio[far].max())))
    return (
        f"flops is {times} times 6·params·tokens in {list_rows(rows.index[far] + 1)}. Allocations follow the table's "
        "count; if that is not what you mean, check the units and the columns used."
    )
