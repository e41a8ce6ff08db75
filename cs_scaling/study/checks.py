"""What is wrong with a study, short of fitting it. A dry run must be quick, so this needs no pandas."""

import math
from collections.abc import Iterator, Sequence
from statistics import correlation

from cs_scaling.config.data import CHEAP_EPOCHS, DataSource, PythonSource, TextFiles
from cs_scaling.data import paths
from cs_scaling.errors import InputError
from cs_scaling.io.units import counted, format_count
from cs_scaling.store import PlannedRun
from cs_scaling.store.status import RunStatus
from cs_scaling.study.settings import LONGEST_WARMUP

LEAST_SPAN = 4
COLLAPSED = 0.25
"""The share of a layer's experts that must be idle for its router to count as collapsed."""


def repeated_data(runs: Sequence[PlannedRun]) -> Iterator[str]:
    if epochs := [count for run in runs if (count := run.number("epochs")) > 1.01]:
        yield f"{len(epochs)} of {len(runs)} runs repeat their data, for up to {_epochs(max(epochs))}"


def unlike_scores(runs: Sequence[PlannedRun]) -> Iterator[str]:
    """Whether the data makes losses differ in what they measure. Until data is prepared, that is not known."""
    known = {run.info.score_key: run.config["data"] for run in runs if run.number("epochs")}
    if len(set(map(repr, known.values()))) > 1:
        yield (
            "The runs are scored on different text or in different tokens, so their losses cannot be compared. "
            "Give them the same data.validation and, across tokenizers, use --column loss=bits_per_byte."
        )


def collapsed_routers(runs: Sequence[RunStatus]) -> Iterator[str]:
    scores = {each.run.info.run_id: each.result.outcome.scores for each in runs if each.result}
    idle = {run: float(each.get("idle_experts") or 0) for run, each in scores.items()}
    if collapsed := [run for run, share in idle.items() if share >= COLLAPSED]:
        worst = max(collapsed, key=idle.__getitem__)
        yield (
            f"Routing has collapsed in {len(collapsed)} of {len(runs)} runs: in a layer of {worst}, {idle[worst]:.0%} "
            "of the experts get under a tenth of their share. Raise model.router_aux_loss_coef, or use fewer experts."
        )


def likely_repeats(data: DataSource, longest: float) -> Iterator[str]:
    """The same for text that is not yet tokenized, which has at most about a token for each byte."""
    most = min(data.unique_tokens or math.inf, text_bytes(data))
    if longest > 1.01 * most:
        yield (
            f"The data has at most {format_count(most)} tokens, so the longest run repeats it for at least "
            + _epochs(longest / most)
        )


def _epochs(count: float) -> str:
    cure = "That bends the law: add data, or fit --law data_constrained."
    return f"{format_count(count)} epochs. " + (
        cure if count > CHEAP_EPOCHS else f"Up to about {CHEAP_EPOCHS} cost little."
    )


def text_bytes(data: DataSource) -> float:
    """The size of the text, or infinity where its files are absent or compressed."""
    try:
        if isinstance(data, PythonSource | TextFiles):
            files = paths.text_files(data.path)[0] if isinstance(data, TextFiles) else paths.python_source_files()
            if not any(file.suffix.lower() in (".gz", ".zst", ".zstd", ".bz2", ".xz", ".parquet") for file in files):
                return sum(file.stat().st_size for file in files) or math.inf
    except (InputError, OSError):
        pass
    return math.inf


def weak_design(runs: Sequence[PlannedRun]) -> Iterator[str]:
    """Why a law in size and length could not be fitted to these runs, or not tested on them."""
    pairs = {(run.number("params"), run.number("tokens")) for run in runs}
    if not all(params and tokens for params, tokens in pairs):
        return
    if len(pairs) == 1:  # a single run, or a search for its settings, is no attempt at a law
        return
    sizes, lengths = zip(*pairs, strict=True)
    counts = [_count_levels(sizes), _count_levels(lengths)]
    if min(counts) < 3 or len(pairs) < 6:
        yield (
            f"These runs cannot pin a law down: distinct sizes {counts[0]}, lengths {counts[1]}, pairs {len(pairs)}. "
            "A law needs 3 sizes at 3 lengths each, and a tested forecast 4 or 5 sizes."
        )
        return
    if abs(correlation([math.log(size) for size in sizes], [math.log(length) for length in lengths])) > 0.998:
        yield (
            "Tokens follow from size in every run, so a law cannot tell the effects of the two apart. "
            "Add other numbers of tokens per parameter, or other budgets."
        )
    for name, values in (("sizes", sizes), ("lengths", lengths)):
        if max(values) < LEAST_SPAN * min(values):
            yield (
                f"The {name} span only a factor of {max(values) / min(values):.2g}, too little to pin their exponent "
                "down. Aim for 10; small runs cost little."
            )
    if counts[0] == 3:
        yield "3 sizes fit a curve and cannot test it. Add a smaller one."
    warmups = [run.number("warmup_steps") / run.info.steps for run in runs]
    if long := [share for share in warmups if share > LONGEST_WARMUP]:
        some = counted(len(long), "run")
        yield f"Warmup fills up to {max(long):.0%} of {some}, which makes short runs look worse. Shorten it."


def _count_levels(values: Sequence[float]) -> int:
    """How many values differ by more than 1%."""
    count, last = 0, 0.0
    for value in sorted(values):
        if value > 1.01 * last:
            count, last = count + 1, value
    return count
