"""The shape of any kind of model from its parameter count: ours, a published family's, or a plug-in's."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cs_scaling.config.families import Proportions
from cs_scaling.config.models import Model, model_kinds
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.study.sizing import COUNT_SLACK, DEPTH_POWER, DEPTH_SLACK, mlp_unit, usual_head_dim, usual_widths

Fields = dict[str, Any]
UsualShape = Callable[[float], Mapping[str, int]]
"""The fields of our dense transformer with about so many parameters."""

_CHANGE_THE_COUNT = ("num_attention_heads", "moe_intermediate_size", "vocab_size")
_TRIES, _NEAR_ENOUGH = 6, 0.02


def model_of(fields: Mapping[str, Any]) -> Model:
    return model_kinds.validate(fields)


def shaped(model: Mapping[str, Any], params: float, vocab_size: int, usual: UsualShape) -> Fields:
    """`model` with a shape of about this many parameters.

    A plug-in takes our transformer's shape at whichever size brings its own count nearest, in the fields that it has.
    """
    if model.get("scaled_from"):
        return _in_proportion(dict(model), params, vocab_size)
    kind = model_kinds.class_of(model)
    if kind is None or (kind is TransformerConfig and not any(map(model.get, _CHANGE_THE_COUNT))):
        return {**model, **usual(params)}
    settable = kind.model_fields.keys() - ({"head_dim"} if model.get("num_attention_heads") else set())
    tried: list[tuple[float, Fields]] = []
    asked = params
    while len(tried) < _TRIES and not (tried and abs(tried[-1][0]) < _NEAR_ENOUGH):
        try:
            fields = {**model, **{name: value for name, value in usual(asked).items() if name in settable}}
            miss = math.log(model_of(fields).params(vocab_size) / params)
        except ValueError:
            if not tried:
                raise
            break
        tried.append((miss, fields))
        asked /= math.exp(miss)
    return min(tried, key=lambda each: abs(each[0]))[1]


def as_a_family(model: TransformerConfig) -> Fields:
    """Its fields, for `shaped` to give it any size in the same proportions, and with the data's vocabulary."""
    own = {"vocab_size", *Proportions.model_fields}
    like = Proportions(
        hidden_size=model.hidden_size,
        num_hidden_layers=model.num_hidden_layers,
        head_dim=model.head_dim,
        num_attention_heads=model.heads,
        num_key_value_heads=model.key_value_heads,
        intermediate_size=model.active_mlp_size,
        long_window_layers=model.long_layers if model.sliding_window else (),
    )
    fields = model.model_dump(mode="json", exclude=own | {"moe_intermediate_size"})
    return fields | {"scaled_from": like.model_dump(mode="json")}


def _in_proportion(model: Fields, params: float, vocab_size: int) -> Fields:
    like = Proportions.model_validate(model["scaled_from"])

    def usual_depth(width: int) -> float:
        return max(2.0, like.num_hidden_layers * (width / like.hidden_size) ** DEPTH_POWER)

    def count(width: int, depth: int) -> int:
        return model_of(model | _shape(like, model, width, depth)).params(vocab_size)

    def rough_miss(width: int) -> float:
        layer = 3 * like.intermediate_size + 2 * like.head_dim * (like.num_attention_heads + like.num_key_value_heads)
        return abs(math.log(width * (vocab_size + usual_depth(width) * layer * width / like.hidden_size) / params))

    def candidates() -> Iterator[tuple[float, int, int]]:
        for width in sorted({like.hidden_size, *usual_widths()}, key=rough_miss)[:7]:
            first, each = count(width, 1), count(width, 2) - count(width, 1)
            exact = max(2.0, 1 + (params - first) / each)
            for depth in {math.floor(exact), math.ceil(exact)}:
                misses = math.log(count(width, depth) / params) / COUNT_SLACK, math.log(depth / usual_depth(width))
                yield math.hypot(misses[0], misses[1] / DEPTH_SLACK), width, depth

    return model | _shape(like, model, *min(candidates())[1:])


def _shape(like: Proportions, model: Fields, width: int, depth: int) -> Fields:
    """Heads shrink as ours do, until a group of them fits. The MLP and the heads keep their ratios to the width."""
    scale, group = width / like.hidden_size, like.num_attention_heads // like.num_key_value_heads
    span = scale * like.num_attention_heads * like.head_dim
    size = min(like.head_dim * usual_head_dim(width) / usual_head_dim(like.hidden_size), max(like.head_dim, 128))
    while size > 8 and size * group > 1.2 * span:
        size /= 2
    size = max(4, 2 * round(size / 2))
    group = max(1, min(group, round(span / size)))
    keys = max(1, round(span / size / group))
    shape = {"hidden_size": width, "num_hidden_layers": depth, "head_dim": size}
    shape |= {"num_attention_heads": keys * group, "num_key_value_heads": keys}
    experts = model_of(model | shape | {"long_window_layers": None})
    parts = getattr(experts, "num_experts_per_tok", 1) if experts.experts > 1 else 1
    unit = math.gcd(mlp_unit(width) if parts == 1 else max(4, mlp_unit(width) // 4), like.intermediate_size // parts)
    mlp = parts * unit * max(1, round(scale * like.intermediate_size / parts / unit))
    long = [layer for layer in range(depth) if layer * like.num_hidden_layers // depth in like.long_window_layers]
    return shape | {"intermediate_size": mlp, "long_window_layers": long or None}
