import json
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cs_scaling import InputError
from cs_scaling.rollout import DeadlockError, RolloutConfig, simulate, take_batch
from tests.conftest import ROOT

CASES = json.loads((ROOT / "tests/reference/rollout.json").read_text())
UNIT = {"sigma": 0.0}

configs = st.builds(
    RolloutConfig,
    lengths=st.sampled_from(
        [UNIT, {"sigma": 1.0}, {"sigma": 2.0, "cap": 3.0}, {"kind": "array", "values": [0.1, 0.2, 3], "resample": True}]
    ),
    n_lanes=st.integers(1, 24),
    batch_size=st.integers(1, 12),
    max_staleness=st.integers(0, 4),
    train_time=st.sampled_from([0.0, 0.1, 0.3, 1.0, 2.5]),
    n_steps=st.integers(1, 15),
    drop_stale=st.booleans(),
    seed=st.integers(0, 99),
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_cases(case):
    result = simulate(RolloutConfig(**case["config"]))
    for name, expected in case["expected"].items():
        assert getattr(result, name) == (expected if isinstance(expected, int) else pytest.approx(expected, rel=1e-9))


def test_a_case_worked_by_hand():
    # Lane 1 spends 5 units on one response, while lane 0 feeds the steps; by then that response is too old.
    lengths = [1, 5, 1, 1, 1, 1, 1]
    config = RolloutConfig(lengths=lengths, n_lanes=2, batch_size=1, max_staleness=1, n_steps=3, drop_stale=True)
    result = simulate(config)
    assert result.steps.to_numpy().tolist() == [[1, 2, 0], [3, 4, 1], [5, 6, 2]]
    assert result.trained[["id", "lag", "step"]].to_numpy().tolist() == [[0, 0, 0], [2, 0, 1], [3, 0, 2]]
    assert result.trace["dropped"].tolist() == [False, True, False, False, False]
    assert (result.wall_time, result.wasted_frac, result.lane_util) == (6, 5 / 9, 9 / 12)
    assert result.length_bias == pytest.approx(1 / (9 / 5) - 1)


@given(configs)
def test_synchronous_runs_have_no_lag(config):
    result = simulate(config.replace(max_staleness=0))
    assert (result.max_lag, result.n_dropped, result.n_started) == (0, 0, config.n_steps * config.batch_size)


@given(configs)
def test_dropping_keeps_the_lag_within_the_limit(config):
    assert simulate(config.replace(drop_stale=True)).trained["lag"].between(0, config.max_staleness).all()


@given(configs)
def test_every_response_is_accounted_for(config):
    result = simulate(config)
    trace, trained = result.trace, result.trained
    assert trace["id"].tolist() == list(range(result.n_started))
    assert trained["id"].nunique() == trace["lag"].count() == config.n_steps * config.batch_size
    assert trace["dropped"].sum() == result.n_dropped and not trained["dropped"].any()
    assert 0 <= result.n_started - len(trained) - result.n_dropped <= config.max_staleness * config.batch_size
    assert (trained["end"].to_numpy() <= result.steps["start"].to_numpy()[trained["step"]] + 1e-9).all()
    assert not (trace["start"] < trace.groupby("lane")["end"].shift() - 1e-9).any()


@given(configs)
def test_the_fast_queue_does_what_the_default_policy_says(config):
    fast, plain = simulate(config), simulate(config, take_batch=lambda *arguments: take_batch(*arguments))
    assert fast.trace.equals(plain.trace) and fast.trained.equals(plain.trained)


def test_lognormal_lengths_follow_numpys_stream_however_many_are_drawn():
    trace = simulate(RolloutConfig(lengths={"sigma": 0.7, "cap": None}, n_steps=300, seed=5)).trace
    generator = np.random.default_rng(5)
    expected = [math.exp(0.7 * generator.standard_normal()) for _ in range(len(trace))]
    np.testing.assert_allclose(trace["end"] - trace["start"], expected, rtol=1e-9)


@pytest.mark.parametrize("kind", [list, tuple, np.array, pd.Series])
def test_measured_lengths_are_used_in_order(kind):
    config = RolloutConfig(lengths=kind([3, 1, 2, 4]), n_lanes=2, batch_size=2, max_staleness=0, n_steps=2)
    assert simulate(config).wall_time == 3 + 1 + 4 + 1
    assert RolloutConfig.model_validate_json(config.model_dump_json()) == config


def test_running_out_of_lengths_is_an_error_unless_they_are_resampled():
    with pytest.raises(InputError, match=r"its 3 lengths run out.*resample: true"):
        simulate(RolloutConfig(lengths=[1, 2, 3]))
    config = RolloutConfig(lengths={"kind": "array", "values": [1, 2, 3], "resample": True, "scale": 2})
    trace = simulate(config).trace
    assert set(trace["end"] - trace["start"]) == {2, 4, 6}
    assert not simulate(config.replace(seed=1)).trace.equals(trace)


@pytest.mark.parametrize(
    "fields",
    [{"lengths": []}, {"lengths": [1, 0]}, {"lengths": [math.nan]}, {"n_lanes": 0}, {"n_lanes": "1B"},
     {"n_steps": "1B"}, {"max_staleness": -1}, {"may_start": "no_colon"}],
)  # fmt: skip
def test_impossible_configs_are_refused(fields):
    with pytest.raises(ValueError):
        RolloutConfig(**fields)


def test_a_users_policies_decide_what_starts_and_what_is_trained():
    def newest_first(queue, version, batch_size, max_staleness, drop_stale):
        queue.sort(key=lambda response: -response.id)
        return (queue[:batch_size], [], queue[batch_size:]) if len(queue) >= batch_size else (None, [], queue)

    config = RolloutConfig(lengths=UNIT, n_lanes=4, batch_size=2, max_staleness=0, n_steps=2)
    result = simulate(config, may_start=lambda *_: True, take_batch=newest_first)
    assert result.trained["id"].tolist() == [3, 2, 7, 6]
    assert result.lane_util == 1


@pytest.mark.parametrize(
    "policies",
    [
        {"may_start": lambda *_: False},
        {"take_batch": lambda queue, *_: (None, [], queue)},
        {"take_batch": lambda queue, *_: (None, queue, [])},  # lanes stay busy for ever
    ],
)
def test_policies_under_which_nothing_trains_are_a_deadlock(policies):
    with pytest.raises(DeadlockError, match="version 0"):
        simulate(RolloutConfig(n_lanes=2, batch_size=2), **policies)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda queue, *_: (None, [], []), "each queued response once"),
        (lambda queue, *_: (None, queue, queue), "each queued response once"),
        (lambda queue, *_: (queue[:1] or None, [], queue[1:]), "a batch of 1"),
        (lambda *_: None, "must return"),
    ],
)
def test_a_policy_that_miscounts_is_told_so(policy, message):
    with pytest.raises(InputError, match=message):
        simulate(RolloutConfig(), take_batch=policy)


def test_the_simulator_and_its_runner_import_no_jax():
    code = "import sys, cs_scaling.rollout.runner, cs_scaling.rollout.report; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
