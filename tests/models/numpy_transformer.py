"""The decoder's formulas, written out plainly in float64 for one row."""

import numpy as np


def rms(x, gain, eps):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * gain


def rotate(x, frequencies):
    half = x.shape[-1] // 2
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * np.outer(np.arange(len(x)), frequencies))
    return np.hstack([turned.real, turned.imag])


def attend(q, k, v, scale, window=None, documents=None):
    out = np.zeros_like(q)
    for i in range(len(q)):
        seen = [j for j in range(i + 1) if window is None or i - j <= window]
        seen = [j for j in seen if documents is None or documents[j] == documents[i]]
        weights = np.exp(scale * k[seen] @ q[i])
        out[i] = weights @ v[seen] / weights.sum()
    return out


def logits(config, params, tokens, vocab_size, spans=None, documents=None):
    """`spans` gives each layer's (window, frequencies, scale)."""
    p = {name: np.asarray(value, np.float64) for name, value in params.items()}
    size, eps = config.head_dim, config.rms_norm_eps
    width = config.hidden_size / config.base_hidden_size if config.parameterization != "standard" else 1
    depth = config.num_hidden_layers / config.base_num_hidden_layers if config.parameterization == "completep" else 1
    usual = (None, config.rope_theta ** (-2 * np.arange(size // 2) / size), config.attention_scale or size**-0.5)
    x = p.get("embedding", p["head"])[tokens]
    for layer in range(config.num_hidden_layers):
        w = {name.removeprefix("blocks/"): value[layer] for name, value in p.items() if name.startswith("blocks/")}
        window, frequencies, scale = spans[layer] if spans else usual
        h = rms(x, w["attention_norm"], eps)
        q, k, v = ((h @ w[f"attention/{name}"]).reshape(len(x), -1, size) for name in ("query", "key", "value"))
        if config.qk_norm:
            q, k = rms(q, w["attention/query_norm"], eps), rms(k, w["attention/key_norm"], eps)
        heads = []
        for head in range(q.shape[1]):
            group = head // (q.shape[1] // k.shape[1])
            turned = rotate(q[:, head], frequencies), rotate(k[:, group], frequencies)
            heads.append(attend(*turned, v[:, group], scale, window, documents))
        x = x + np.hstack(heads) @ w["attention/output"] / depth
        h = rms(x, w["mlp_norm"], eps)
        gate = h @ w["mlp/gate"]
        x = x + (gate / (1 + np.exp(-gate)) * (h @ w["mlp/up"])) @ w["mlp/down"] / depth
    out = rms(x, p["final_norm"], eps) @ p["head"][:vocab_size].T / width
    if cap := config.logit_cap:
        out = cap.scale / (1 + np.exp(-(out + cap.shift) / cap.width))
    return out


def cross_entropy(row_logits, token):
    return np.log(np.exp(row_logits).sum()) - row_logits[token]


def random_params(shapes, seed=0):
    random = np.random.default_rng(seed)
    return {
        name: (name.endswith("norm") + 0.25 * random.normal(size=leaf.shape)).astype(np.float32)
        for name, leaf in shapes.items()
    }
