import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from cs_scaling.io.yaml_file import parse_yaml
from cs_scaling.study.schema import grid_schema

SHIPPED = sorted((Path(__file__).parents[2] / "sweeps").glob("*.yaml"))


@pytest.fixture(scope="module")
def accepts():
    validator = Draft202012Validator(grid_schema())
    return lambda text: validator.is_valid(parse_yaml(text, "grid").value)


def test_the_command_prints_a_valid_schema_with_every_union_expanded(cli):
    status, out, _ = cli("schema")
    Draft202012Validator.check_schema(json.loads(out))
    assert (status, "x-kinds" in out, "adam_peak_value" in out) == (0, False, True)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_grid_is_valid(accepts, path):
    assert accepts(path.read_text())


@pytest.mark.parametrize(
    "text",
    [
        "{name: 12e45, base: {tokens: 2B, model: {params: 20M}, steps: null}, grid: {seed: 3}, variants: , tune: }",
        "base: {optimizer: {kind: grouped, groups: {rest: {roles: hidden, optimizer: {kind: lion}}}}}",
        "base: {optimizer: {kind: from_a_plugin, anything: 1}}",
        "base: {data: {kind: mixture, tokenizer: bpe, sources: [{kind: text, path: a, weight: 2}]}}",
        "{design: {kind: isoflop, budgets: 2_000_000}, variants: {sizes: [{model.params: 1M}]}}",
        "{target: {budget: 2000 H100-hours, days: 3, inference_tokens: 1T, max_params: 7B}, recipe: muon_wsd}",
        "{tune: {cheapest: 2, max_flops: 1e19}, execution: {devices: 64}, design: {params: 1M, tokens: [1B]}}",
        "base: {init_from: r5d1f0c8a27b3e496}",
        "{task: 'mine:Runner', base: {whatever: 1}}",
    ],
)
def test_what_may_be_typed_is_valid(accepts, text):
    assert accepts(text)


@pytest.mark.parametrize(
    "text",
    [
        "bass: {}",
        "base: {model: {hiden_size: 8}}",
        "base: {tokens: lots}",
        "base: {seq_len: 0}",
        "base: {optimizer: {kind: sgd, beta2: 0.9}}",
        "base: {optimizer: {lr_scheduler: {decay_frac: 0.2}}}",
        "{task: rollout, base: {seq_len: 64}}",
        "design: {kind: isoflop, params: [1M]}",
        "rules: {lr: {params: {at: 1M}}}",
        "execution: {executor: ray}",
        "recipe: muon",
        "target: {days: 3}",
        "target: {budget: 1e21, weeks: 3}",
    ],
)
def test_a_mistake_is_invalid(accepts, text):
    assert not accepts(text)
