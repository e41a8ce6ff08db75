import numpy as np
import pytest

from cs_scaling.config.optimizers import MuonConfig
from cs_scaling.config.parameters import ParamInfo
from cs_scaling.optim.roles import describe
from tests.optim.driving import run_of

MATRIX, VECTOR = np.ones((2, 2), np.float32), np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("path", "rank", "role"),
    [
        ("w", 2, "hidden"),
        ("b", 1, "bias"),
        ("lora_b", 2, "hidden"),
        ("temperature", 0, "norm"),
        ("params/Embed_0/embedding", 2, "embedding"),
        ("transformer/wte/weight", 2, "embedding"),
        ("model.embed_tokens.weight", 2, "embedding"),
        ("pos_emb", 2, "embedding"),
        ("lm_head/kernel", 2, "head"),
        ("lm_head.weight", 2, "head"),
        ("lm_head/bias", 1, "bias"),
        ("unembed", 2, "head"),
        ("MultiHeadDotProductAttention_0/query/kernel", 2, "hidden"),
        ("layers/multi_head/kernel", 3, "hidden"),
        ("layers/input_layernorm/weight", 2, "norm"),
        ("layers/ln_1/g", 2, "norm"),
        ("layers/dense/bias", 2, "bias"),
    ],
)
def test_roles_follow_common_names_stacked_or_not(path, rank, role):
    assert describe({path: np.ones((2,) * rank)}, {})[path].role == role


def test_only_an_mlps_output_projection_is_marked():
    tree = {"mlp": {"down_proj": MATRIX, "c_proj": MATRIX, "up_proj": MATRIX}, "attn": {"c_proj": MATRIX}}
    assert {path for path, info in describe(tree, {}).items() if info.mlp_output} == {"mlp/down_proj", "mlp/c_proj"}


def test_given_roles_win_and_reach_the_built_optimizer():
    tree, roles = {"out": MATRIX, "layers": [MATRIX, MATRIX]}, {"out": "head", "*/0": ParamInfo("embedding")}
    state = MuonConfig().build(run_of(5), roles).init(tree)
    assert list(state.inner["muon"][0].mu) == ["layers/1"]
    assert MuonConfig().routing(tree, roles).splitlines()[-1].split() == ["out", "head", "adam"]


@pytest.mark.parametrize(
    ("tree", "roles", "message"),
    [
        ({"kernel": MATRIX}, {"kernal": "head"}, "matches no parameter. Did you mean 'kernel'"),
        ({"w": MATRIX}, {"w": "hiden"}, "not a role. Did you mean 'hidden'"),
        ({"b": VECTOR}, {"b": "hidden"}, "'b' is not a matrix"),
        ({"a/b": MATRIX, "a": {"b": MATRIX}}, {}, "two parameters have the path 'a/b'"),
    ],
)
def test_mistakes_are_named(tree, roles, message):
    with pytest.raises(ValueError, match=message):
        describe(tree, roles)
