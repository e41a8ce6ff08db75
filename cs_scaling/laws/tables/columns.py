"""The names that people give to the columns of a runs table."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from cs_scaling.errors import InputError, did_you_mean

# Our name, then other people's in tiers. An earlier tier wins; two matches within a tier are ambiguous.
_NAMES = {
    "params": (
        "n parameters param n_params num_params n_parameters num_parameters param_count parameter_count "
        "params_count number_of_parameters model_size model_params model_parameters params_active "
        "params_active_precise active_params active_parameters",
        "params_total total_params total_parameters trainable_params params_non_embedding non_embedding_params",
        "size",
    ),
    "tokens": (
        "d token n_tokens num_tokens number_of_tokens token_count training_tokens train_tokens total_tokens "
        "tokens_seen seen_tokens tokens_trained trained_tokens consumed_tokens num_input_tokens_seen",
        "data_size dataset_size samples samples_seen num_samples",
    ),
    "flops": (
        "c flop compute compute_budget training_flop training_flops train_flops total_flops total_flos "
        "training_compute compute_flops flop_budget flops_budget",
        "budget",
    ),
    "loss": (
        "val_loss valid_loss validation_loss eval_loss evaluation_loss final_val_loss final_validation_loss "
        "final_eval_loss loss_val loss_eval loss_validation",
        "final_loss test_loss smooth_loss smoothed_loss cross_entropy ce_loss nll",
        "train_loss training_loss final_train_loss loss_train",
        "l",
    ),
    "lr": ("learning_rate peak_lr max_lr base_lr peak_learning_rate max_learning_rate",),
    "batch_tokens": ("tokens_per_batch tokens_per_step batch_size_tokens",),
    "batch_size": ("global_batch_size bs bsz batch",),
    "experts": ("num_experts n_experts num_local_experts n_routed_experts number_of_experts",),
    "unique_tokens": ("tokens_unique",),
    "steps": ("total_steps num_steps n_steps max_steps train_steps training_steps",),
    "step": ("global_step iteration",),
    "warmup_steps": ("num_warmup_steps",),
    "run": ("run_name exp_name experiment_name", "name"),
    "trunk_id": (),
    "run_id": (),
    "status": ("state",),
}
ESSENTIAL = ("params", "tokens", "flops", "loss")
TEXT = ("run", "run_id", "trunk_id", "status", "variant")
NUMERIC = tuple(name for name in _NAMES if name not in TEXT)

_FLOP_PREFIXES = {"mega": 1e6, "giga": 1e9, "tera": 1e12, "peta": 1e15, "exa": 1e18, "zetta": 1e21}
_FLOP_UNITS = {
    **{f"{p}flop{s}": scale for name, scale in _FLOP_PREFIXES.items() for p in (name, name[0]) for s in ("", "s")},
    **{f"{rate}day{s}": 8.64e19 for rate in ("pf", "pfs", "pflops", "petaflop", "petaflops") for s in ("", "s")},
}
_SCALES = {
    **dict.fromkeys(("k", "thousand", "thousands"), 1e3),
    **dict.fromkeys(("m", "million", "millions"), 1e6),
    **dict.fromkeys(("b", "bn", "g", "billion", "billions"), 1e9),
    **dict.fromkeys(("t", "trillion", "trillions"), 1e12),
    **{f"{times}{ten}{n}": 10.0**n for times in ("", "x") for ten in ("1e", "10") for n in (3, 6, 9, *range(12, 25))},
    **_FLOP_UNITS,
}
_REMARKS = {"n", "d", "c", "l", "nats", "natstoken", "count", "flop", "flops", "tokens", "params", "final", "val"}
_UNIT = re.compile(r"(.+?)(?:[(\[](?:in )?([^()\[\]]+)[)\]]|[_ ](?:in[_ ])?([a-z]+))")
_UNIT_FIRST = re.compile(r"([mb]|(?:m|b|tr)illions?)(?:of)?(params|parameters|tokens)")
_FLOPS_IN_A_UNIT = re.compile(rf"(?:total|train|training|compute)*({'|'.join(_FLOP_UNITS)})")
_BITS_PER_BYTE = re.compile(r"(?:final)?(val|valid|validation|eval|test|train|)(?:bpb|bitsperbyte)")
_PATH = re.compile(
    r"(?:config|hparams|args|summary|metrics|results|params|model|train|training|throughput|optimizer|data)[./](.+)"
)
_PLANNED = ("lr", "batch_tokens", "batch_size")
"""What a tracker's config states, and its summary holds only the last value of."""


def _plain(header: str) -> str:
    return unicodedata.normalize("NFKC", header[:200]).strip().casefold()


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


_MEANINGS = {
    _key(alias): (ours, tier)
    for ours, tiers in _NAMES.items()
    for tier, aliases in enumerate((ours, *tiers))
    for alias in aliases.split()
}


@dataclass(frozen=True)
class Match:
    """A column of the user's that means one of ours, and the unit that its header gives."""

    theirs: str
    ours: str
    scale: float = 1.0
    rank: tuple[int, int] = (0, 0)
    stands_in: bool = False
    """Whether it is used only for want of another, and so keeps its own name too."""


def recognise(header: str) -> Match | None:
    """What a header means, in any case or spacing, under a tracker's prefix, or with a unit as in `Params (M)`."""
    name, depth = _plain(header), 0
    while True:
        stem, scale = _without_unit(name)
        for candidate, factor in ((name, 1.0), (stem, scale)):
            ours, tier = _MEANINGS.get(_key(candidate), ("", 0))
            # A nested `name` or `size` is the name or size of something else.
            if ours and not (depth and (ours in TEXT or _key(candidate) == "size")):
                is_last_value = ours in _PLANNED and header.startswith("summary.")
                return Match(header, ours, factor, ((depth > 0) + is_last_value, tier))
        if not (path := _PATH.fullmatch(name)):
            return None
        name, depth = path[1], depth + 1


def _stand_in(header: str) -> Match | None:
    """What a header means in a table that has nothing better. Beside sizes and lengths, `tflops` is a speed."""
    name = _plain(header)
    while path := _PATH.fullmatch(name):
        name = path[1]
    if unit := _FLOPS_IN_A_UNIT.fullmatch(_key(name)):
        return Match(header, "flops", _SCALES[unit[1]], stands_in=True)
    if unit := _UNIT_FIRST.fullmatch(_key(name)):
        return Match(header, _MEANINGS[unit[2]][0], _SCALES[unit[1]], stands_in=True)
    if split := _BITS_PER_BYTE.fullmatch(_key(name)):
        return Match(header, "loss", rank=("train" in header.casefold(), split[1] in ("test", "")), stands_in=True)
    return None


def _scale_in(header: str) -> float:
    match = recognise(header) or _stand_in(header)
    return match.scale if match else _without_unit(_plain(header))[1]


def _without_unit(name: str) -> tuple[str, float]:
    if match := _UNIT.fullmatch(name):
        unit = _key(match[2] or match[3])
        if unit in _SCALES and "loss" not in name:
            return match[1], _SCALES[unit]
        if match[2] and unit in _REMARKS:
            return match[1], 1.0
    return name, 1.0


def is_unit(cell: str) -> bool:
    """Whether a cell could stand in a row of units below the header: `(M)`, `nats`, a dash or nothing."""
    return not cell[:1].isdigit() and _key(cell) in ("", *_SCALES, *_REMARKS)


def with_unit(header: str, unit: str) -> str:
    """The header, with a unit from the row below it where that changes the numbers."""
    if "%" in unit and not recognise(header):
        return f"{header} (%)"
    scaled = f"{header} ({_key(unit)})"
    return scaled if _key(unit) in _SCALES and recognise(scaled) else header


def find_column(name: str, headers: Iterable[str]) -> str | None:
    """The header that a user means by `name`: as typed, under `config.`, or in another case or spacing."""
    headers = list(headers)
    for candidate in (name, f"config.{name}", name.removeprefix("config.")):
        if candidate in headers:
            return candidate
    alike = [header for header in headers if _key(header) in (_key(name), _key(f"config.{name}"))]
    return alike[0] if len(alike) == 1 else None


def match_columns(headers: Sequence[str], chosen: Mapping[str, str], source: str) -> tuple[list[Match], list[str]]:
    """The column to use for each of our names, and a note wherever another could have been meant."""
    matches, notes = [], []
    for ours, name in chosen.items():
        if ours not in _NAMES:
            cure = f"Ours comes first: --column {name}={ours}" if name in _NAMES else did_you_mean(ours, _NAMES)
            raise InputError(f"--column {ours}={name}: {ours!r} is not one of our columns. {cure}")
        if (theirs := find_column(name, headers)) is None:
            raise InputError(f"{source}: there is no column {name!r} to use as {ours}. {did_you_mean(name, headers)}")
        matches.append(Match(theirs, ours, _scale_in(theirs)))
    taken = {match.theirs for match in matches}
    known = [match for header in headers if header not in taken and (match := recognise(header))]
    given = {*chosen, *(match.ours for match in known)}
    needs_counts = len(given & {"params", "tokens", "flops"}) < 2
    for header in headers:
        match = None if header in taken else _stand_in(header)
        if match and match.ours not in given and (match.ours == "loss" or needs_counts):
            known.append(match)
    for ours in _NAMES:
        rivals = sorted((match for match in known if match.ours == ours), key=lambda match: match.rank)
        if ours in chosen or not rivals:
            continue
        best = [match for match in rivals if match.rank == rivals[0].rank]
        # `N` beside `n` is the parameter count, as `D` beside `d` is the tokens and not the width.
        best = [match for match in best if match.theirs in (ours, "N", "D", "C")] or best
        if len(best) > 1 and ours in ESSENTIAL:
            names = " and ".join(repr(match.theirs) for match in best)
            raise InputError(f'{source}: {names} could each be {ours}. Choose: --column {ours}="{best[0].theirs}"')
        matches.append(best[0])
        others = [match.theirs for match in rivals if match is not best[0] and "train" not in match.theirs.casefold()]
        if ours == "loss" and others:
            notes.append(
                f"The loss is taken from {best[0].theirs!r}, but the table also has {others[0]!r}. "
                f'To use that: --column loss="{others[0]}"'
            )
    return matches, notes
