import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest

from cs_scaling import InputError, TrainingConfig, TransformerConfig, export_run
from cs_scaling.tasks.language import hugging_face
from experiments.export_logits import FAMILIES, our_logits
from tests import tiny
from tests.conftest import ROOT
from tests.study.lawful import plan
from tests.tasks.language.families import TOKENS, write_folder

REFERENCE = json.loads((ROOT / "tests/reference/families.json").read_text())


def start(folder, **changes):
    return {"model": None, "model.dtype": "float32", "init_from": str(folder)} | changes


def loaded(tmp_path, folder, **execution):
    compiled, run = tiny.prepared(tmp_path / "data", start(folder), **execution)
    return run, compiled.placed(run.spec.read_weights)


def planned(folder, **changes):
    return plan({"base": tiny.base(start(folder, **changes))}).runs[0].info


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_transformers_and_is_written_back_as_it_was(tmp_path, family):
    tensors = write_folder(tmp_path / "model", family)
    run, weights = loaded(tmp_path, tmp_path / "model")
    logits = our_logits(run.config.model, run.task.model.bind(weights), TOKENS, 256)
    np.testing.assert_allclose(logits[0, -1, :12], REFERENCE[family], atol=1e-4)

    written = hugging_face.tensors(run.config, jax.device_get(weights), 256)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-6), written, tensors)
    keys = hugging_face.model_config(run.config, 256, None)
    assert (keys["model_type"], hugging_face.obstacles(run.config)) == (family, [])
    assert TransformerConfig(**keys).meaning() == run.config.model.meaning()
    assert keys["max_position_embeddings"] == run.config.model.max_position_embeddings > run.config.seq_len


def test_each_device_gets_its_own_part_of_weights_in_bfloat16(tmp_path):
    write_folder(tmp_path / "model", "mixtral", ml_dtypes.bfloat16)
    whole = loaded(tmp_path, tmp_path / "model")[1]
    split = loaded(tmp_path, tmp_path / "model", mesh={"fsdp": 2, "expert": 2, "tensor": 2})[1]
    jax.tree.map(np.testing.assert_array_equal, split, whole)
    assert split["blocks/mlp/up"].addressable_shards[0].data.shape == (3, 2, 16, 12)


def test_a_run_goes_on_from_its_own_export(tmp_path):
    (first,) = tiny.sweep(tmp_path).itertuples()
    export_run(first.run_id, tmp_path / "export", runs=tmp_path)
    still = {"optimizer.lr_scheduler.peak_value": [1e-12, 0.01]}
    runs = tiny.sweep(tmp_path, start(tmp_path / "export"), name="on", grid=still)
    assert runs["loss"][0] == pytest.approx(first.loss, abs=1e-5)
    assert runs["loss"][1] < first.loss - 0.05


def test_the_id_follows_the_weights_and_not_the_folder(tmp_path):
    write_folder(tmp_path / "a", "llama")
    write_folder(tmp_path / "b", "llama", np.float16)
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    a, b, moved = (planned(tmp_path / name).run_id for name in ("a", "b", "moved"))
    assert a == moved != b


def with_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model-1.safetensors").unlink(), "lacks 1 of its shards, such as model-1"),
        (lambda f: (f / "model-1.safetensors").write_bytes(b"version https"), "model-1.safetensors is damaged"),
        (lambda f: (f / "model.safetensors.index.json").rename(f / "pytorch_model.bin"), "are pickles"),
        (lambda f: with_config(f, intermediate_size=16), r"calls for model.layers.0.mlp.gate_proj.weight shaped \(16"),
        (lambda f: with_config(f, mlp_bias=False), "_proj.bias, for which its config.json has no place"),
        (lambda f: with_config(f, quantization_config={"bits": 4}), "quantization_config is not supported"),
    ],
)
def test_a_faulty_folder_is_refused_by_its_cause(tmp_path, damage, message):
    write_folder(tmp_path / "model", "llama")
    damage(tmp_path / "model")
    with pytest.raises(InputError, match=message):
        planned(tmp_path / "model")


def test_another_shape_or_tokenizer_is_refused(tmp_path):
    (first,) = tiny.sweep(tmp_path, {"data.tokenizer": {"kind": "bpe", "vocab_size": 260}, "steps": 4}).itertuples()
    folder = export_run(first.run_id, tmp_path / "export", runs=tmp_path).folder
    with pytest.raises(InputError, match=r"num_hidden_layers is 2, and that of .* is 1"):
        planned(folder, **{"model.num_hidden_layers": 2})
    with pytest.raises(InputError, match=r"another tokenizer than the data. Set data.tokenizer"):
        tiny.sweep(tmp_path, start(folder, **{"data.tokenizer": "bytes"}))
    assert TrainingConfig(init_from=folder, steps=1).data.tokenizer == str(folder)


def test_a_mix_of_parts_that_no_family_has_is_an_obstacle():
    config = TrainingConfig(model={"qk_norm": True, "mlp_bias": True}, steps=1)
    assert hugging_face.obstacles(config) == ["model.qk_norm: the nearest family, llama, differs in it."]


def test_a_mistral_without_a_window_is_written_back_as_a_mistral():
    configs = (TrainingConfig(model={"family": family}, steps=1) for family in ("mistral", None))
    assert [hugging_face.model_config(config, 256, None)["model_type"] for config in configs] == ["mistral", "llama"]


def test_settings_that_change_the_folder_s_function_are_warned_of_or_refused(tmp_path):
    write_folder(folder := tmp_path / "model", "mixtral")
    assert not any("another function" in each for each in planned(folder, **{"model.num_experts_per_tok": 1}).warnings)
    assert any("rope_theta is 77" in each for each in planned(folder, **{"model.rope_theta": 77}).warnings)
    with pytest.raises(InputError, match="width_multiple is"):
        planned(folder, **{"model.parameterization": "mup", "model.base_hidden_size": 4})
