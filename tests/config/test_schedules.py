import math
from typing import Literal

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cs_scaling.config.optimizers import GroupedOptimizerConfig
from cs_scaling.config.schedules import (
    InverseSqrt,
    Schedule,
    WarmupCosineDecay,
    WarmupDecay,
    WarmupStableDecay,
    register_schedule,
    schedule_kinds,
)
from tests.config.recipes import SCHEDULE, SCHEDULES, assert_is_a_value, each_case


def assert_rates(schedule, n_steps, expected):
    """Both on the host and under jit."""
    steps = np.arange(len(expected))
    np.testing.assert_allclose(schedule.values(steps, n_steps), expected, rtol=1e-10, atol=1e-15)
    traced = jax.jit(jax.vmap(schedule.build(n_steps)))(steps)
    np.testing.assert_allclose(traced, expected, rtol=1e-5, atol=1e-6 * schedule.peak_value)


@each_case("schedules")
def test_reference_rates(case):
    assert_rates(SCHEDULE.validate_python(case["config"]), case["n_steps"], case["lr"])


def test_cosine_equals_optax_when_the_warmup_falls_to_the_peak():
    ours = WarmupCosineDecay(init_value=2.0, peak_value=1.0, warmup_steps=7).build(30)
    theirs = optax.warmup_cosine_decay_schedule(2.0, 1.0, 7, 30, end_value=0.1)
    np.testing.assert_allclose(ours(np.arange(40)), theirs(np.arange(40)), rtol=1e-5)


def test_the_linear_floor_is_min_value():
    assert_rates(WarmupDecay(style="linear", peak_value=1, min_value=0.4), 4, [1, 0.75, 0.5, 0.4, 0.4, 0.4])


def test_a_whole_cycle_comes_back_to_the_peak():
    assert_rates(WarmupDecay(style="cosine", peak_value=1, min_value=0, cycles=1), 4, [1, 0.5, 0, 0.5, 1, 0])


@pytest.mark.parametrize(
    ("shape", "left"),
    [
        ("linear", lambda x: 1 - x),
        ("sqrt", lambda x: 1 - math.sqrt(x)),
        ("cosine", lambda x: (1 + math.cos(math.pi * x)) / 2),
    ],
)
def test_the_cooldown_has_its_shape_and_stays_at_the_floor(shape, left):
    schedule = WarmupStableDecay(peak_value=2, warmup_steps=2, decay_frac=0.45, final_lr_frac=0.1, decay_shape=shape)
    assert_rates(schedule, 10, [0, 1, 2, 2, 2, 2, *(0.2 + 1.8 * left(s / 4) for s in range(4)), 0.2, 0.2])


def test_a_cooldown_of_no_steps_never_starts():
    assert_rates(WarmupStableDecay(peak_value=1, warmup_steps=0), 4, [1] * 6)


def test_a_cooldown_that_overlaps_the_warmup_brings_no_jump():
    rates = WarmupStableDecay(peak_value=1, warmup_steps=50, decay_frac=0.9).values(np.arange(101), 100)
    assert np.abs(np.diff(rates)).max() < 0.021


def test_inverse_sqrt_falls_from_the_peak():
    expected = [0, 0.5, 1, 1.5, *(2 * math.sqrt(4 / step) for step in range(4, 12))]
    assert_rates(InverseSqrt(peak_value=2, warmup_steps=4), 10, expected)
    cooled = np.multiply(expected, [1] * 9 + [0.5, 0, 0])
    assert_rates(InverseSqrt(peak_value=2, warmup_steps=4, decay_frac=0.2), 10, cooled)
    assert_rates(InverseSqrt(peak_value=1, warmup_steps=0), 10, [1, 1, 2**-0.5, 3**-0.5, 0.5])


def test_a_billion_steps_lose_no_accuracy_at_the_cooldowns_end():
    schedule = WarmupStableDecay(peak_value=1, decay_frac=1e-8).build(10**9)
    assert jax.jit(schedule)(10**9 - 1) == pytest.approx(0.1)


def test_the_warmup_comes_in_one_unit():
    in_steps = WarmupCosineDecay(warmup_frac=0.1).replace(warmup_steps=5)
    assert (in_steps.warmup_frac, in_steps.warmup(1000)) == (None, 5)
    assert in_steps.replace(warmup_frac=0.29).warmup(100) == 28
    with pytest.raises(ValueError, match="warmup_frac or warmup_steps, not both"):
        WarmupCosineDecay(warmup_frac=0.1, warmup_steps=5)


def test_a_warmup_as_long_as_the_run_is_refused():
    WarmupDecay(warmup_steps=9).build(10)
    with pytest.raises(ValueError, match="warmup of 10 steps must be shorter than the run of 10"):
        WarmupDecay(warmup_steps=10).build(10)
    with pytest.raises(ValueError, match="at least 1 step"):
        WarmupDecay().build(0)


@pytest.mark.parametrize(
    "bad", [{"peak_value": -1}, {"peak_value": math.nan}, {"warmup_frac": 1}, {"final_lr_frac": 2}, {"warmup": 3}]
)
def test_nonsense_is_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        SCHEDULE.validate_python(bad)


def test_a_missing_kind_means_cosine():
    assert SCHEDULE.validate_python({"peak_value": 1}) == WarmupCosineDecay(peak_value=1)


@pytest.mark.parametrize("kind", SCHEDULES)
@settings(max_examples=25)
@given(data=st.data(), n_steps=st.integers(20, 300))
def test_any_schedule_is_a_value_with_finite_rates(kind, data, n_steps):
    schedule = SCHEDULE.validate_python(data.draw(SCHEDULES[kind]))
    assert_is_a_value(schedule, SCHEDULE)
    rates = schedule.values(np.arange(2 * n_steps), n_steps)
    ceiling = max(schedule.peak_value, schedule.init_value, getattr(schedule, "min_value", 0))
    assert np.all((rates >= 0) & (rates <= ceiling * (1 + 1e-12)))


def test_a_users_schedule_gets_a_warmup_and_can_be_named_and_shared(monkeypatch):
    monkeypatch.setattr(schedule_kinds, "classes", dict(schedule_kinds.classes))

    @register_schedule
    class Halving(Schedule):
        kind: Literal["halving"] = "halving"
        every_steps: int = 100

        def after_warmup(self, step, n_steps, xp):
            return self.peak_value * 0.5 ** (step // self.every_steps)

    fields = {"kind": "halving", "peak_value": 1, "warmup_steps": 2, "every_steps": 3}
    assert_rates(SCHEDULE.validate_python(fields), 7, [0, 0.5, 1, 0.5, 0.5, 0.5, 0.25])
    grouped = GroupedOptimizerConfig(lr_scheduler=fields, groups={"all": {"optimizer": {}, "peak_value": 8}})
    assert grouped.values(np.array([1, 6]), 7)["lr/all"].tolist() == [4, 2]
    assert grouped.trunk(7) is None
