"""The two rules that a user may replace, and their defaults."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cs_scaling.errors import InputError


class Response(NamedTuple):
    """A finished response, as a policy sees it."""

    id: int
    lane: int
    tag: int
    """The version that was current when it began."""
    start: float
    end: float


Choice = tuple[Sequence[Response] | None, Sequence[Response], Sequence[Response]]
MayStart = Callable[[int, int, int, int, int], bool]
TakeBatch = Callable[[list[Response], int, int, int, bool], Choice]


def may_start(n_started: int, n_dropped: int, version: int, max_staleness: int, batch_size: int) -> bool:
    """Generation stays at most `max_staleness` batches ahead of training: AReaL's rule (Fu et al. 2025)."""
    return n_started - n_dropped < (version + max_staleness + 1) * batch_size


def take_batch(queue: list[Response], version: int, batch_size: int, max_staleness: int, drop_stale: bool) -> Choice:
    """The responses that finished first, or None if there are too few; those dropped; and the rest."""
    oldest = version - max_staleness if drop_stale else 0
    fresh = [response for response in queue if response.tag >= oldest]
    dropped = [response for response in queue if response.tag < oldest]
    if len(fresh) < batch_size:
        return None, dropped, fresh
    return fresh[:batch_size], dropped, fresh[batch_size:]


def find_policy(name: str) -> Callable[..., Any]:
    """The function that `module:function` names."""
    module, _, function = name.partition(":")
    try:
        found = getattr(importlib.import_module(module), function, None)
    except Exception as error:  # it is the user's own code
        raise InputError(
            f"the policy {name} cannot be imported: {type(error).__name__}: {error}. "
            "In a grid file, list its file under plugins."
        ) from error
    if not callable(found):
        raise InputError(f"the module {module} has no function {function}; check the policy's name.")
    return found
