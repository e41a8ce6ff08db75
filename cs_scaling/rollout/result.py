"""What a simulation found."""

from dataclasses import dataclass, field, fields

import numpy as np
import pandas as pd

from cs_scaling.config.rollout import RolloutConfig
from cs_scaling.rollout.log import Log


@dataclass(frozen=True, eq=False)
class RolloutResult:
    wall_time: float
    throughput: float
    """Responses trained on, per unit of time."""
    lane_util: float
    trainer_util: float
    mean_lag: float
    max_lag: int
    frac_stale: float
    """The share of trained responses with a lag of 1 or more."""
    n_started: int
    n_dropped: int
    wasted_frac: float
    """The share of the lanes' busy time that went to dropped responses."""
    length_bias: float
    """The mean length of trained responses over that of all started, less 1."""
    trace: pd.DataFrame = field(repr=False)
    """Every response: id, lane, tag, start, end, lag (NaN unless it was trained on), dropped."""
    trained: pd.DataFrame = field(repr=False)
    """The responses trained on, in order, each with its step."""
    steps: pd.DataFrame = field(repr=False)
    """Every training step: start, end, and the version before it."""

    def metrics(self) -> dict[str, float]:
        """Everything but the tables."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}


def summarise(config: RolloutConfig, log: Log, wall_time: float) -> RolloutResult:
    tags, starts, ends, taken = map(np.asarray, (log.tags, log.starts, log.ends, log.trained))
    ids, step_starts = np.arange(len(tags)), np.asarray(log.step_starts)
    versions = np.arange(len(taken)) // config.batch_size
    lags = versions - tags[taken]
    lag_of, dropped = np.full(len(ids), np.nan), np.zeros(len(ids), bool)
    lag_of[taken], dropped[np.asarray(log.dropped)] = lags, True

    columns = {"lane": np.asarray(log.lanes), "tag": tags, "start": starts, "end": ends, "lag": lag_of}
    trace = pd.DataFrame({"id": ids, **columns, "dropped": dropped}, copy=False)
    lengths, busy = ends - starts, float((np.minimum(ends, wall_time) - starts).sum())
    return RolloutResult(
        wall_time=wall_time,
        throughput=len(taken) / wall_time,
        lane_util=busy / (config.n_lanes * wall_time),
        trainer_util=config.n_steps * config.train_time / wall_time,
        mean_lag=float(lags.mean()),
        max_lag=int(lags.max()),
        frac_stale=float((lags >= 1).mean()),
        n_started=len(ids),
        n_dropped=len(log.dropped),
        wasted_frac=float(lengths[dropped].sum()) / busy,
        length_bias=float(lengths[taken].mean() / lengths.mean() - 1),
        trace=trace,
        trained=trace.take(taken).assign(lag=lags, step=versions).reset_index(drop=True),
        steps=pd.DataFrame(
            {"start": step_starts, "end": step_starts + config.train_time, "version": np.arange(config.n_steps)}
        ),
    )
