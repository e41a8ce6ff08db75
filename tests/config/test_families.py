import json

import pytest

from cs_scaling import InputError, RopeScaling, TransformerConfig
from tests.study.lawful import plan

QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"], "attention_bias": False, "attention_dropout": 0.0, "bos_token_id": 151643,
    "eos_token_id": 151645, "head_dim": 128, "hidden_act": "silu", "hidden_size": 1024, "initializer_range": 0.02,
    "intermediate_size": 3072, "max_position_embeddings": 40960, "max_window_layers": 28, "model_type": "qwen3",
    "num_attention_heads": 16, "num_hidden_layers": 28, "num_key_value_heads": 8, "rms_norm_eps": 1e-06,
    "rope_scaling": None, "rope_theta": 1000000, "sliding_window": None, "tie_word_embeddings": True,
    "torch_dtype": "bfloat16", "transformers_version": "4.51.0", "use_cache": True, "use_sliding_window": False,
    "vocab_size": 151936,
}  # fmt: skip
QWEN3_MOE = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "decoder_sparse_step": 1, "hidden_size": 2048,
    "intermediate_size": 6144, "mlp_only_layers": [], "moe_intermediate_size": 768, "norm_topk_prob": True,
    "num_attention_heads": 32, "num_experts": 128, "num_experts_per_tok": 8, "num_hidden_layers": 48,
    "num_key_value_heads": 4, "output_router_logits": False, "router_aux_loss_coef": 0.001,
    "tie_word_embeddings": False,
}  # fmt: skip
LLAMA = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize(("keys", "published"), [(QWEN3, 596_049_920), (QWEN3_MOE, 30_532_122_624)])
def test_a_dry_run_gives_the_published_count_pasted_or_by_path(cli, tmp_path, keys, published):
    (tmp_path / "config.json").write_text(json.dumps(keys, indent=2))
    grid = {"base": {"steps": 10}, "variants": [{"model": keys}, {"model": {"config": "config.json"}, "seed": 1}]}
    (tmp_path / "grid.yaml").write_text(json.dumps(grid))
    assert [run.info.columns["params_total"] for run in plan(tmp_path / "grid.yaml").runs] == [published] * 2
    assert cli("sweep", tmp_path / "grid.yaml", "--dry-run", "--out", tmp_path / "runs")[0] == 0


def test_keys_without_effect_change_nothing():
    idle = {"temperature": 0.6, "dtype": "float16", "sliding_window": 8, "pad_token_id": 0, "_name_or_path": "a"}
    assert TransformerConfig(**LLAMA, **idle) == TransformerConfig(**LLAMA)


def test_the_heads_decide_their_size_unless_it_is_given():
    assert TransformerConfig(**LLAMA).head_dim == 32
    assert (
        TransformerConfig(**LLAMA).meaning()
        == TransformerConfig(hidden_size=64, num_hidden_layers=2, head_dim=32).meaning()
    )
    assert TransformerConfig(**LLAMA, head_dim=8).attention_sizes == (2, 2, 8)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act: 'gelu' is not supported"),
        ({"attention_dropout": 0.1}, "attention_dropout: 0.1 is not supported"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping is not supported"),
        ({"hiden_size": 50}, "Did you mean 'hidden_size'"),
        ({"model_type": "gemma"}, "'gemma' is none of llama"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "beta_fast": 8}}, "beta_fast does nothing"),
        ({"model_type": "qwen3_moe", "num_key_value_heads": 1, "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"vocab_size": 100}, "the data has 256 tokens"),
        ({"config": "nowhere"}, "there is no file"),
    ],
)
def test_a_key_whose_effect_we_lack_is_refused_by_name(keys, message):
    with pytest.raises(InputError, match=message):
        plan({"base": {"model": LLAMA | keys, "steps": 1}})


@pytest.mark.parametrize(
    "field",
    [
        {"factor": 3}, {"original_max_position_embeddings": 512}, {"beta_slow": 4}, {"beta_fast": 8},
        {"truncate": False}, {"attention_factor": 1.5}, {"rope_type": "llama3", "low_freq_factor": 2},
        {"rope_type": "llama3", "high_freq_factor": 16},
    ],
)  # fmt: skip
def test_each_field_of_rope_scaling_moves_the_frequencies_or_the_scale(field):
    usual = {"rope_type": field.get("rope_type", "yarn"), "factor": 2, "original_max_position_embeddings": 1024}
    spans = {TransformerConfig(head_dim=64, rope_scaling=each).initial_span() for each in (usual, usual | field)}
    assert len(spans) == 2


@pytest.mark.parametrize("keys", [QWEN3, QWEN3_MOE], ids=["dense", "experts"])
def test_a_ladder_keeps_the_family_s_proportions_and_parts(keys):
    sizes = [2e6, 2e7, 2e8]
    ladder = {"recipe": "muon_wsd", "base": {"model": keys}, "design": {"params": sizes, "tokens_per_param": 20}}
    full = TransformerConfig(**keys)
    for run, size in zip(plan(ladder).runs, sizes, strict=True):
        model = TransformerConfig(**run.config["model"])
        assert run.info.columns["params"] == pytest.approx(size, rel=0.1)
        assert model.heads * model.head_dim / model.hidden_size == pytest.approx(2, rel=0.25)
        assert model.active_mlp_size / model.hidden_size == pytest.approx(3, rel=0.1)
        assert model.heads // model.key_value_heads == full.heads // full.key_value_heads
        assert (model.experts, model.rope_theta, model.family) == (full.experts, 1e6, keys["model_type"])


def test_scaled_to_its_own_size_a_family_has_its_own_shape_and_the_recipe_adds_no_part():
    llama = QWEN3 | {"model_type": "llama"}
    own = TransformerConfig(**llama).replace(vocab_size=None)
    (run,) = plan({"recipe": "muon_wsd", "base": {"model": llama | {"params": own.params(256)}, "steps": 1000}}).runs
    assert TransformerConfig(**run.config["model"]).meaning() == own.meaning()


def test_keys_beside_a_config_json_overrule_it_or_are_refused(tmp_path):
    scaled = {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500}}
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA | scaled))
    assert TransformerConfig(config=path).rope_scaling.factor == 2
    unscaled = TransformerConfig(config=path, rope_scaling=None)
    assert (unscaled.rope_scaling, unscaled.rope_theta) == (None, 500)
    longer = RopeScaling(rope_type="linear", factor=4)
    assert TransformerConfig(config=path, rope_scaling=longer).rope_scaling == longer
    with pytest.raises(ValueError, match="sliding_window does nothing in this llama"):
        TransformerConfig(config=path, sliding_window=16)
