"""What Hugging Face calls each of our transformer's parameters."""

import numpy as np

from cs_scaling.config.transformer import TransformerConfig

_IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{f"attention/{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")},
    **{f"attention/{name}_norm": f"self_attn.{name[0]}_norm" for name in ("query", "key")},
    **{f"mlp/{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_OF_EXPERTS = {
    "mixtral": ("block_sparse_moe", {"gate": "w1", "up": "w3", "down": "w2"}),
    "qwen3_moe": ("mlp", {name: f"{name}_proj" for name in ("gate", "up", "down")}),
}


def tensor_names(model: TransformerConfig, family: str, tied: bool) -> dict[str, np.ndarray]:
    """For each path, an array of names with an axis for the layer and one for the expert, where ours has those."""
    table, layers = "model.embed_tokens.weight", range(model.num_hidden_layers)
    names: dict[str, object] = {"head": table} if tied else {"embedding": table, "head": "lm_head.weight"}
    names["final_norm"] = "model.norm.weight"
    block, matrices = _OF_EXPERTS[family] if model.experts > 1 else ("", {})
    for path in (path for path in model.param_infos() if path.startswith("blocks/")):
        part = path.removeprefix("blocks/")
        if matrix := matrices.get(part.removeprefix("mlp/")):
            each = [f"{block}.experts.{expert}.{matrix}.weight" for expert in range(model.experts)]
            names[path] = [[f"model.layers.{layer}.{name}" for name in each] for layer in layers]
        else:
            module = f"{block}.gate" if part == "mlp/router" else _IN_A_LAYER[part.removesuffix("_bias")]
            kind = "bias" if part.endswith("_bias") else "weight"
            names[path] = [f"model.layers.{layer}.{module}.{kind}" for layer in layers]
    return {path: np.array(each, object) for path, each in names.items()}
