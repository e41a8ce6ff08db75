"""The mixtures that a design asks for."""

import math
import random
from collections.abc import Iterator
from itertools import count, islice

from cs_scaling.config.data import Mixture, TrainedBPE

_UNEVENNESS = (1.0, 0.5, 1.5)
"""Powers of the draws. At 1, around equal weights, all mixtures are as likely as each other."""
_PARTS = 1000


def comparable(data: Mixture) -> Mixture:
    """With one tokenizer and one headline loss, whatever weights it is then given."""
    if not (data.validation_weights or any(each.path for each in data.validation[:1])):
        sets = [source.data.validation for source in data.sources]
        names = [name if len(own) < 2 else f"{name}_{own[0].name}" for name, own in zip(data.names, sets, strict=True)]
        data = data.replace(validation_weights=[*zip(names, (source.weight for source in data.sources), strict=True)])

    def alike(tokenizer: object) -> object:
        return tokenizer.replace(equal_shares=True) if isinstance(tokenizer, TrainedBPE) else tokenizer

    sources = [
        each.replace(data=each.data.replace(tokenizer=alike(vars(each.data)["tokenizer"]))) for each in data.sources
    ]
    return data.replace(tokenizer=alike(data.tokenizer), sources=sources)


def sampled(data: Mixture, mixtures: int) -> list[Mixture]:
    """Its own first. A source of weight 0 stays out of all."""
    own = {name: source.weight for name, source in zip(data.names, data.sources, strict=True) if source.weight}
    if len(own) < 2:
        raise ValueError("a design of mixtures needs at least 2 sources with a weight above 0")
    distinct = {_in_parts(list(own.values())): data}
    for parts in islice(_draws(list(own.values())), 20 * mixtures):
        if len(distinct) < mixtures and parts not in distinct:
            weights = {name: part / _PARTS for name, part in zip(own, parts, strict=True)}
            distinct[parts] = data.with_weights(dict.fromkeys(data.names, 0) | weights)
    return list(distinct.values())


def _draws(own: list[float]) -> Iterator[tuple[int, ...]]:
    """Centred between its own weights and equal ones. Python keeps `random()` the same in every version."""
    yield _in_parts([1.0] * len(own))
    for number in count():
        draw, power = random.Random(number).random, _UNEVENNESS[number % len(_UNEVENNESS)]
        yield _in_parts([math.sqrt(weight) * (-math.log1p(-draw())) ** power for weight in own])


def _in_parts(weights: list[float]) -> tuple[int, ...]:
    return tuple(round(_PARTS * weight / sum(weights)) for weight in weights)
