"""A transformer's shape from its parameter count."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from cs_scaling.config.base import unchecked
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.errors import InputError
from cs_scaling.io.units import format_count
from cs_scaling.runner import Columns

SHAPE = ("hidden_size", "num_hidden_layers", "head_dim", "num_key_value_heads", "intermediate_size")
MLP_RATIO = 8 / 3
FURTHEST = 1.5
"""A shape whose count is off by more than this factor is refused."""
MAX_WIDTH = 2**17
DEPTH_POWER = 0.75

_TIERS = ((4096, 1024, 128), (2048, 512, 128), (1024, 256, 64), (512, 128, 64), (256, 32, 32), (64, 16, 16), (0, 8, 8))
"""From each width on: what widths are multiples of, and the head size. Wider models' heads divide more ways."""
_WIDTHS_TRIED = 9
COUNT_SLACK, DEPTH_SLACK, _MLP_SLACK = 0.03, 0.25, 0.15
"""Deviations in logarithms that count as equally bad."""


@dataclass(frozen=True)
class Family:
    """What a model's shape holds on to. Whatever is None follows from its size."""

    hidden_size: int | None = None
    num_hidden_layers: int | None = None
    head_dim: int | None = None
    num_key_value_heads: int | None = None
    intermediate_size: int | None = None
    mlp_ratio: float = MLP_RATIO
    heads_per_key: int = 1


def vocab_size_of(columns: Columns, hidden_size: int) -> int:
    """The vocabulary behind a language model's parameter counts."""
    return (int(columns["params"] or 0) - int(columns["params_non_embedding"] or 0)) // hidden_size


def usual_depth(width: int) -> float:
    """Passes through GPT-2's 12 layers at width 768, and near Llama's 80 at 8192."""
    return max(2.0, 12 * (width / 768) ** DEPTH_POWER)


@lru_cache(maxsize=4096)
def shape_for(params: float, vocab_size: int, family: Family) -> dict[str, int]:
    """The model fields of the most ordinary shape with about this many parameters."""

    def rough_miss(width: int) -> float:
        layer = 4 * width + 3 * (family.intermediate_size or family.mlp_ratio * width)
        return abs(math.log(width * (vocab_size + layer * (family.num_hidden_layers or usual_depth(width))) / params))

    widths = [family.hidden_size] if family.hidden_size else sorted(_widths(family), key=rough_miss)[:_WIDTHS_TRIED]
    models = [model for width in widths for model in _models(params, vocab_size, width, family)]
    best = min(models, key=lambda model: _oddness(model, params, vocab_size, family))
    if not 1 / FURTHEST <= best.params(vocab_size) / params <= FURTHEST:
        held = [name for name in SHAPE if getattr(family, name)]
        raise InputError(
            f"no shape has about {format_count(params)} parameters with a vocabulary of {vocab_size:,}; the nearest "
            f"has {format_count(best.params(vocab_size))}. Ask for that, "
            + (f"or remove model.{' or model.'.join(held)}" if held else "or use a smaller vocabulary")
        )
    return {name: value for name in SHAPE if (value := getattr(best, name)) is not None}


def _tier(width: int) -> tuple[int, int]:
    return next((unit, head_dim) for start, unit, head_dim in _TIERS if width >= start)


def usual_head_dim(width: int) -> int:
    return _tier(width)[1]


def mlp_unit(width: int) -> int:
    """What an MLP's width is a multiple of."""
    return 8 if width < 256 else 64 if width < 2048 else 256


def usual_widths() -> list[int]:
    return [width for width in _widths(Family()) if width % 4 == 0]


def _head_dim(width: int, family: Family) -> int:
    """The tier's head size or, for a width between the usual ones, the largest that divides it."""
    keys = family.num_key_value_heads or family.heads_per_key
    usual = usual_head_dim(width)
    sizes = range(usual if width % usual == 0 else 2 * usual, 1, -2)
    return family.head_dim or next((size for size in sizes if width % (size * keys) == 0), 2)


def _widths(family: Family) -> list[int]:
    """Under a large vocabulary the width decides the count, so the narrowest models may have any even width."""
    keys, widths = family.num_key_value_heads or family.heads_per_key, [0]
    while widths[-1] < MAX_WIDTH:
        unit, head_dim = _tier(widths[-1]) if widths[-1] >= 64 else (2, 2)
        step = math.lcm(unit, (family.head_dim or head_dim) * keys)
        widths.append((widths[-1] // step + 1) * step)
    return widths[1:]


def _models(params: float, vocab_size: int, width: int, family: Family) -> Iterator[TransformerConfig]:
    """The shapes of one width that come nearest to the count, which is linear in the depth and in the MLP's width."""
    head_dim, unit = _head_dim(width, family), mlp_unit(width)
    grouped = width // head_dim // family.heads_per_key if family.heads_per_key > 1 else None
    narrow = TransformerConfig.model_construct(
        hidden_size=width, head_dim=head_dim, num_key_value_heads=family.num_key_value_heads or grouped
    )

    def model(depth: int, mlp: int | None) -> TransformerConfig:
        return unchecked(narrow, num_hidden_layers=depth, intermediate_size=mlp)

    usual = family.intermediate_size
    if usual is None and (family.mlp_ratio != MLP_RATIO or narrow.mlp_size % unit):
        usual = math.ceil(family.mlp_ratio * width / unit) * unit
    outside = model(0, usual).params(vocab_size)
    exact = max(2.0, (params - outside) / (model(1, usual).params(vocab_size) - outside))
    depths = {math.floor(exact), math.ceil(exact), round(math.sqrt(exact * usual_depth(width)))}
    for depth in [family.num_hidden_layers] if family.num_hidden_layers else sorted(depths):
        yield (plain := model(depth, usual))
        mlp = round((plain.mlp_size + (params - plain.params(vocab_size)) / (3 * width * depth)) / unit) * unit
        if not family.intermediate_size and 0.7 <= mlp / plain.mlp_size <= 1.5 and mlp != plain.mlp_size:
            yield model(depth, mlp)


def _oddness(model: TransformerConfig, params: float, vocab_size: int, family: Family) -> float:
    width = model.hidden_size
    misses = (
        math.log(model.params(vocab_size) / params) / COUNT_SLACK,
        0 if family.num_hidden_layers else math.log(model.num_hidden_layers / usual_depth(width)) / DEPTH_SLACK,
        0 if family.intermediate_size else math.log(model.mlp_size / width / family.mlp_ratio) / _MLP_SLACK,
        3 * (width % 8 > 0) + 2 * (model.head_dim < 8),
    )
    return sum(miss**2 for miss in misses)
