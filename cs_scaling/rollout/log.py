"""All that has happened in a simulation, in columns, since a million small objects would cost more than it does."""

from array import array
from dataclasses import dataclass, field
from functools import partial

_integers, _floats = partial(array, "q"), partial(array, "d")


@dataclass
class Log:
    """The first four columns are indexed by a response's id."""

    lanes: "array[int]" = field(default_factory=_integers)
    tags: "array[int]" = field(default_factory=_integers)
    starts: "array[float]" = field(default_factory=_floats)
    ends: "array[float]" = field(default_factory=_floats)
    trained: "array[int]" = field(default_factory=_integers)
    """Ids, batch after batch."""
    dropped: "array[int]" = field(default_factory=_integers)
    step_starts: "array[float]" = field(default_factory=_floats)
