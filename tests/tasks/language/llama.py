"""Llama and Qwen3 as their papers describe them, in NumPy, from the names and layout of an exported folder."""

import numpy as np


def llama_logits(config, tensors, tokens):
    size, length = config["head_dim"], len(tokens)
    angles = np.arange(length)[:, None, None] / config["rope_theta"] ** (np.arange(size) % (size // 2) * 2 / size)
    future = np.triu(np.full((length, length), -np.inf), 1)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T

    def rotated(x):
        return x * np.cos(angles) + np.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1) * np.sin(angles)

    x = tensors["model.embed_tokens.weight"][tokens].astype(float)
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{name}_proj").reshape(length, -1, size) for name in "qkv")
        if config["model_type"] == "qwen3":
            q, k = norm(q, f"{layer}.self_attn.q_norm"), norm(k, f"{layer}.self_attn.k_norm")
        k, v = (each.repeat(config["num_attention_heads"] // config["num_key_value_heads"], 1) for each in (k, v))
        weights = np.exp(np.einsum("thk,shk->hts", rotated(q), rotated(k)) / np.sqrt(size) + future)
        mixed = np.einsum("hts,shk->thk", weights / weights.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(length, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head")
