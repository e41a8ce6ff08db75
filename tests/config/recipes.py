"""Reference cases, and strategies that draw any schedule, optimizer or stage table as raw fields."""

import json
from pathlib import Path

import pytest
from hypothesis import strategies as st
from pydantic import TypeAdapter

from cs_scaling.config.optimizers import OptimizerConfig
from cs_scaling.config.schedules import ScheduleConfig

SCHEDULE, OPTIMIZER = TypeAdapter(ScheduleConfig), TypeAdapter(OptimizerConfig)


def reference(name):
    return json.loads((Path(__file__).parent.parent / "reference" / f"{name}.json").read_text())


def each_case(name):
    return pytest.mark.parametrize("case", reference(name), ids=lambda case: case["name"])


def fields(kind, required=None, **optional):
    return st.fixed_dictionaries({"kind": st.just(kind), **(required or {})}, optional=optional)


def merged(*parts):
    return st.tuples(*parts).map(lambda dicts: {name: value for part in dicts for name, value in part.items()})


rates, fractions, betas = st.just(0.0) | st.floats(1e-9, 10), st.floats(0, 1), st.floats(0, 0.9999)
warmups = st.fixed_dictionaries({"warmup_frac": st.floats(0, 0.99)}) | st.fixed_dictionaries(
    {}, optional={"warmup_steps": st.integers(0, 19)}
)
cooldowns = {
    "decay_frac": fractions,
    "final_lr_frac": fractions,
    "decay_shape": st.sampled_from(["linear", "sqrt", "cosine"]),
}
starts = merged(warmups, st.fixed_dictionaries({}, optional={"peak_value": rates, "init_value": rates}))
SCHEDULES = {
    "warmup_cosine_decay": fields("warmup_cosine_decay", final_lr_frac=fractions),
    "warmup_decay": fields(
        "warmup_decay",
        style=st.sampled_from(["constant", "linear", "cosine"]),
        min_value=rates,
        decay_end_frac=st.floats(0, 2),
        cycles=st.floats(0, 3),
    ),
    "warmup_stable_decay": fields("warmup_stable_decay", **cooldowns),
    "inverse_sqrt": fields("inverse_sqrt", **cooldowns),
}
SCHEDULES = {kind: merged(starts, shape) for kind, shape in SCHEDULES.items()}
schedules = st.one_of(*SCHEDULES.values())
ramps = st.fixed_dictionaries({"warmup_steps": st.integers(0, 50), "cooldown_steps": st.integers(0, 50)})
RULES = {
    "sgd": fields("sgd", momentum=betas),
    "adamw": fields(
        "adamw",
        beta1=betas,
        beta2=betas,
        weight_decay=rates,
        eps_root=rates,
        decay_mode=st.sampled_from(["coupled", "independent", "squared"]),
        update_every=st.integers(1, 4),
    ),
    "rmsprop": fields("rmsprop", decay=betas),
    "lion": fields("lion", beta1=betas, beta2=betas),
    "adafactor": fields("adafactor", momentum=betas, weight_decay_rate=rates),
    "muon": fields("muon", momentum=betas | ramps, adam_peak_value=rates),
    "anvil": fields("anvil", momentum=betas | ramps, blend_frac=fractions)
    | fields("anvil", blend_step=st.integers(0, 99)),
}


def optimizers(kind, schedules=schedules):
    scheduled, rules = st.fixed_dictionaries({"lr_scheduler": schedules}), st.one_of(*RULES.values())
    if kind != "grouped":
        return merged(RULES[kind], scheduled, st.fixed_dictionaries({}, optional={"grad_clip_norm": st.none()}))

    def groups(optimizers, **optional):
        first = st.fixed_dictionaries({"roles": st.just(["hidden"]), "optimizer": optimizers}, optional=optional)
        return {"groups": st.fixed_dictionaries({"a": first, "b": st.fixed_dictionaries({"optimizer": optimizers})})}

    own = fields("grouped", groups(merged(rules, scheduled)))
    return own | merged(fields("grouped", groups(rules, peak_value=rates)), scheduled)


each_optimizer = pytest.mark.parametrize("kind", [*RULES, "grouped"])


@st.composite
def stage_tables(draw):
    shares = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    durations = [share / sum(shares) for share in shares] + [None] * draw(st.integers(0, 1))
    row = st.fixed_dictionaries(
        {"batch_tokens": st.integers(1, 10**7), "seq_len": st.integers(1, 4096)},
        optional={"lr_mul": rates, "prefix_weights": st.lists(fractions, min_size=1, max_size=3)},
    )
    optional = {
        "growth_steps": st.integers(0, 20),
        "extension_steps": st.integers(0, 20 * (durations[-1] is None)),
        "cooldown_frac": fractions,
        "lr_floor": fractions,
        "momentum": ramps,
        "untie_stage": st.integers(0, len(durations) - 1),
    }
    required = {"base_steps": st.integers(1, 100), "growth_stage": st.integers(0, len(shares) - 1)}
    rows = [draw(row) | {"duration": duration} for duration in durations]
    return draw(st.fixed_dictionaries(required, optional=optional)) | {"stages": rows}


def assert_is_a_value(config, adapter):
    """A config survives JSON and a plain dump, hashes like its copies, and cannot be changed."""
    for copy in adapter.validate_json(config.model_dump_json()), adapter.validate_python(config.model_dump()):
        assert (copy, hash(copy), copy.meaning()) == (config, hash(config), config.meaning())
    for name in type(config).model_fields:
        with pytest.raises(ValueError, match="frozen"):
            setattr(config, name, None)
