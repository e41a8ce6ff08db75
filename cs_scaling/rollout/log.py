"""All that has happened in a simulation, in columns, since a million small objects would cost more than it does."""

from array import array
from dataclasses import dataclass, field


@dataclass
class Log:
    """The first four columns are indexed by a response's id."""

    lanes: "array[int]" = field(default_factory=lambda: array("q"))
    tags: "array[int]" = field(default_factory=lambda: array("q"))
    starts: "array[float]" = field(default_factory=lambda: array("d"))
    ends: "array[float]" = field(default_factory=lambda: array("d"))
    trained: "array[int]" = field(default_factory=lambda: array("q"))
    """Ids, batch after batch."""
    dropped: "array[int]" = field(default_factory=lambda: array("q"))
    step_starts: "array[float]" = field(default_factory=lambda: array("d"))
