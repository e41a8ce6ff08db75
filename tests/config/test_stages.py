import numpy as np
import pytest
from hypothesis import given
from pydantic import TypeAdapter

from cs_scaling.config.stages import MomentumRamp, StagedSchedule, StagePoint
from tests.config.recipes import assert_is_a_value, each_case, stage_tables

TABLE = TypeAdapter(StagedSchedule)


def row(duration, **fields):
    return {"duration": duration, "batch_tokens": 64, "seq_len": 16, **fields}


@each_case("staged")
def test_reference_tables(case):
    table = StagedSchedule(**case["config"])
    assert [list(span) for span in table.boundaries] == case["boundaries"]
    for name in ("total_steps", "total_tokens", "untie_step"):
        assert getattr(table, name) == case[name]
    for expected in case["steps"]:
        point = table.at(expected["step"])
        assert point.stage == expected["stage"]
        for name in ("lr_multiplier", "mtp_weights", "prefix_weight", "momentum"):
            assert getattr(point, name) == pytest.approx(expected[name], abs=1e-6), (expected["step"], name)


def test_a_bare_table_changes_only_the_batch():
    table = StagedSchedule(stages=[row(0.5), row(0.5, batch_tokens="1k")], base_steps=10)
    assert (table.total_tokens, table.untie_step) == (5320, None)
    assert [table.at(step) for step in (4, 5, 99)] == [StagePoint(stage, 1, (1,), 0, None) for stage in (0, 1, 1)]


def test_an_empty_extension_holds_no_step_but_rules_past_the_end():
    last = row(None, lr_mul=3, mtp_weights_start=[1, 1], mtp_weights_end=[1, 0], prefix_weights=[0.2, 0.1])
    table = StagedSchedule(stages=[row(1), last], base_steps=6)
    assert table.boundaries == ((0, 6), (6, 6))
    assert (table.at(5).stage, table.at(6)) == (0, StagePoint(1, 3, (1, 0), 0.1, None))


def test_a_stage_that_rounds_to_no_steps_is_skipped():
    table = StagedSchedule(stages=[row(0.5), row(0.01), row(0.49)], base_steps=4)
    assert [table.at(step).stage for step in range(4)] == [0, 0, 2, 2]


def test_tokens_are_counted_past_int64():
    assert StagedSchedule(stages=[row(1, batch_tokens=10**10)], base_steps=10**9).total_tokens == 10**19


def test_a_ramp_with_no_steps_stays_high():
    assert MomentumRamp(warmup_steps=0, cooldown_steps=0).value(np.arange(4), 3, np) == pytest.approx([0.93] * 4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stages": [row(0.5), row(0.4)]}, "add up to 0.9, which gives 90 of the 100"),
        ({"stages": [row(None), row(1)]}, "stage 0 needs a duration"),
        ({"stages": [row(None)]}, "stage 0 needs a duration"),
        ({"stages": []}, "at least 1"),
        ({"extension_steps": 5}, "add a last stage without a duration"),
        ({"growth_steps": 5}, "needs growth_stage"),
        ({"stages": [row(1), row(None)], "growth_stage": 1}, "main stages are numbered 0 to 0"),
        ({"untie_stage": 1}, "untie_stage is 1, but the stages are numbered 0 to 0"),
        ({"untie_stage": -1}, "greater than or equal to 0"),
        ({"final_long_window": 8}, "needs windows"),
        ({"stages": [row(0.5, windows=[1, 2]), row(0.5)]}, "stage 1 has no windows"),
        ({"stages": [row(1, windows=[3, 1])]}, "short, long"),
        ({"stages": [row(1, mtp_weights_start=[1, 0.5], mtp_weights_end=[1])]}, "pad the shorter"),
        ({"momentum": {"high": 1}}, "less than 1"),
        ({"momentum": {"low": 0.95}}, "is above high"),
    ],
)
def test_nonsense_is_refused_with_its_cause(fields, message):
    with pytest.raises(ValueError, match=message):
        StagedSchedule(**{"stages": [row(1)], "base_steps": 100} | fields)


def test_a_negative_step_is_refused():
    with pytest.raises(ValueError, match="count from 0"):
        StagedSchedule(stages=[row(1)], base_steps=5).at(-1)


@given(stage_tables())
def test_any_table_is_a_value_whose_steps_add_up_to_its_tokens(fields):
    table = StagedSchedule(**fields)
    assert_is_a_value(table, TABLE)
    points = [table.at(step) for step in range(table.total_steps)]
    assert sum(table.stages[point.stage].batch_tokens for point in points) == table.total_tokens
    assert all(0 <= point.lr_multiplier < np.inf for point in points)
