"""Do we and `transformers` give the same logits, for models that either has saved?

PyTorch is no dependency of ours, so it gets an environment of its own:

    python -m venv .venv-torch && .venv-torch/bin/pip install torch transformers
    python experiments/export_logits.py .venv-torch/bin/python

Out: each case is really trained, exported, and loaded there by AutoModelForCausalLM and AutoTokenizer. In: a model of
each family is made there with random weights, saved in shards, and read as `init_from` reads it. The exit status is 1
if any logit differs by more than 1e-4, or any token differs.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

TOLERANCE = 1e-4
CORPUS = Path(__file__).resolve().parent.parent / "tests" / "corpus"
TEXT = "Größer is better , isn't it ?\n" + (CORPUS / "validation.txt").read_text(encoding="utf-8")[:400]
SEQ_LEN = 64
BPE = {"kind": "bpe", "vocab_size": 300}
STAGE = {"duration": 0.5, "batch_tokens": 512, "seq_len": SEQ_LEN}
SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
SHAPE |= {"intermediate_size": 24, "vocab_size": 270, "max_position_embeddings": 128}
LONGER = {"factor": 4.0, "original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    | {"rope_scaling": LONGER | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": {"sliding_window": 9, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": WINDOW | {"max_window_layers": 1},
    "qwen3": WINDOW | {"max_window_layers": 2, "rope_scaling": LONGER | {"rope_type": "yarn"}},
    "mixtral": {"num_local_experts": 4, "sliding_window": 20},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "attention_bias": True},
}
CASES = {
    **{name: {"model": SHAPE | keys | {"model_type": name}} for name, keys in FAMILIES.items()},
    "Llama, bytes": {},
    "Llama, BPE, tied, grouped queries, muP, own scale and theta": {
        "data.tokenizer": BPE,
        "model": {"tie_word_embeddings": True, "num_key_value_heads": 2, "attention_scale": 0.2, "rope_theta": 500}
        | {"parameterization": "mup", "base_hidden_size": 16},
    },
    "Qwen3, BPE, CompleteP, own scale, untied halfway": {
        "data.tokenizer": BPE,
        "model": {"qk_norm": True, "attention_scale": 0.5, "tie_word_embeddings": True, "num_key_value_heads": 1}
        | {"parameterization": "completep", "base_hidden_size": 16, "base_num_hidden_layers": 1},
        "stages": {"stages": [STAGE, STAGE], "base_steps": 100, "untie_stage": 1},
        **dict.fromkeys(("seq_len", "batch_size", "steps")),
    },
}


def ours(root):
    """Train and export each case, and save our own tokens and logits beside it."""
    import jax

    from cs_scaling import TrainingConfig, run_sweep
    from cs_scaling.data.cache import Cache
    from cs_scaling.data.sources import shared_vocabulary, sources_of
    from cs_scaling.runner import WEIGHTS
    from cs_scaling.store import Store
    from cs_scaling.study.export import export_run
    from cs_scaling.tasks.language.task import flat_model
    from cs_scaling.train.checkpoints import load_weights

    base = {
        "model": {"hidden_size": 32, "num_hidden_layers": 2, "head_dim": 8},
        "data": {"kind": "text", "path": str(CORPUS / "train.txt"), "validation": str(CORPUS / "validation.txt")},
        "optimizer": {"eps_root": 0, "lr_scheduler": {"kind": "warmup_stable_decay", "peak_value": 0.01}},
        **{"seq_len": SEQ_LEN, "batch_size": 8, "steps": 100, "eval_tokens": 512},
    }
    variants = [{"name": name, **changes} for name, changes in CASES.items()]
    runs = run_sweep({"base": base, "variants": variants}, root / "runs", workers=0, progress=False)
    store = Store(root / "runs")
    for number, run_id in enumerate(runs["run_id"]):
        export_run(run_id, root / str(number), runs=store.root)
        config = TrainingConfig.model_validate(store.run(run_id).result().config)
        vocabulary = shared_vocabulary(sources_of(config.data), Cache(store.data))
        tokens = vocabulary.encoder()([TEXT])[0].astype(int)
        model = flat_model(config.model, vocabulary.size, config.stages is not None)
        weights = jax.device_put(load_weights(store.run(run_id).outputs_with_weights() / WEIGHTS))
        logits = our_logits(config.model, model.bind(weights), tokens[None, :SEQ_LEN], vocabulary.size)
        np.savez(root / f"{number}.npz", tokens=tokens, logits=logits)


def our_logits(config, module, tokens, vocab_size):
    import jax

    from cs_scaling.models.options import ForwardOptions
    from cs_scaling.tasks.language.task import forward

    features = jax.jit(lambda: forward(module, tokens, ForwardOptions(spans=config.spans(None)[0]))[0])()
    return np.asarray(config.logits(vocab_size, features, module.head[...])[..., : config.table_rows(vocab_size)])


def read_theirs(root):
    import jax

    from cs_scaling import TrainingConfig
    from cs_scaling.data import CorpusFacts
    from cs_scaling.data.cache import Cache
    from cs_scaling.tasks.language.pretrained import from_pretrained
    from cs_scaling.tasks.language.runner import language_spec
    from cs_scaling.tasks.language.task import flat_model

    passed = True
    for name in FAMILIES:
        config, expected = TrainingConfig(init_from=root / name, steps=1), np.load(root / f"{name}.npz")
        read = from_pretrained(config, language_spec(config, CorpusFacts(256), "plain"), 256, Cache(root)).read_weights
        model = flat_model(config.model, 256)
        weights = {path: read(path, shape, (slice(None),) * len(shape)) for path, shape in model.shapes.items()}
        logits = our_logits(config.model, model.bind(jax.device_put(weights)), expected["tokens"], 256)
        difference, shards = np.abs(logits - expected["logits"]).max(), len(list((root / name).glob("*.safetensors")))
        print(f"In, {name}: {shards} shards, largest logit {np.abs(logits).max():.3g}, difference {difference:.2g}")
        passed &= difference <= TOLERANCE
    return passed


def save_theirs(root):
    import torch
    import transformers

    torch.manual_seed(0)
    for name, keys in FAMILIES.items():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **SHAPE, **keys))
        tokens = torch.randint(256, (2, SEQ_LEN))
        with torch.no_grad():
            for weights in model.parameters():
                weights += 0.2 * torch.randn_like(weights)
            np.savez(root / f"{name}.npz", tokens=tokens.numpy(), logits=model.eval()(tokens).logits.numpy())
        model.save_pretrained(root / name, max_shard_size="40KB")


def theirs(root):
    """In the other environment: load each export, and compare."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    passed = True
    for number, name in enumerate(CASES):
        folder, expected = root / str(number), np.load(root / f"{number}.npz")
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = tokenizer(TEXT, verbose=False)["input_ids"]
        with torch.no_grad():
            logits = model(torch.tensor(expected["tokens"][None, :SEQ_LEN])).logits.numpy()
        prompt = tokenizer("The ", return_tensors="pt")
        generated = model.generate(**prompt, min_new_tokens=8, max_new_tokens=8).shape[1] - prompt.input_ids.shape[1]
        found = {
            "class": type(model).__name__,
            "largest_logit": float(np.abs(expected["logits"]).max()),
            "largest_difference": float(np.abs(logits - expected["logits"]).max()),
            "same_tokens": tokens == expected["tokens"].tolist() and tokenizer.decode(tokens) == TEXT,
            "every_weight_used": not any(loading.values()),
            "generates": generated == 8,
        }
        print(f"Out, {name}: {json.dumps(found)}")
        passed &= found["largest_difference"] <= TOLERANCE and all(value is not False for value in found.values())
    return passed


if __name__ == "__main__":
    if sys.argv[1:2] == ["--theirs"]:
        save_theirs(Path(sys.argv[2]))
        sys.exit(0 if theirs(Path(sys.argv[2])) else 1)
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        ours(Path(scratch))
        failed = subprocess.run([sys.argv[1], __file__, "--theirs", scratch], check=False).returncode
        sys.exit(0 if read_theirs(Path(scratch)) and not failed else 1)
