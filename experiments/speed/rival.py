"""The rival: our model, batch and optimizer in PyTorch, with fused attention, and fused AdamW or its own Muon.

It runs in its own environment. Each line of standard input is a JSON request, answered by one line.
"""

import json
import math
import os
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width, head_dim, mlp, qk_norm):
        super().__init__()
        self.head_dim = head_dim
        self.query_norm, self.key_norm = (
            nn.RMSNorm(head_dim, eps=1e-6) if qk_norm else nn.Identity() for _ in range(2)
        )
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.qkv, self.output = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate, self.up = nn.Linear(width, mlp, bias=False), nn.Linear(width, mlp, bias=False)
        self.down = nn.Linear(mlp, width, bias=False)

    def forward(self, x, cos, sin):
        def rotate(heads):
            first, second = heads.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)

        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            rotate(self.query_norm(q)), rotate(self.key_norm(k)), v, is_causal=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Model(nn.Module):
    def __init__(self, width, layers, head_dim, mlp, seq_len, vocab_size, qk_norm=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size, bias=False)
        self.blocks = nn.ModuleList(Block(width, head_dim, mlp, qk_norm) for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        angles = torch.outer(torch.arange(seq_len), 10_000 ** (-torch.arange(0, head_dim, 2) / head_dim))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, rows):
        x = self.embedding(rows[:, :-1])
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), rows[:, 1:].flatten())


def newton_schulz_in_float32(x, coefficients, steps, eps):
    """PyTorch's own works in bfloat16, which is slow on a CPU that lacks it."""
    (a, b, c), tall = coefficients, len(x) > x.shape[1]
    x = (x.T if tall else x) / x.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


def make_muon(model, request):
    """Its compiled step, and the parameters that it leaves to AdamW. A constant rate lets it compile once."""
    if request["muon"] == "float32":
        torch.optim._muon._zeropower_via_newtonschulz = newton_schulz_in_float32
    hidden = [weights for weights in model.blocks.parameters() if weights.ndim == 2]
    others = [weights for weights in model.parameters() if all(weights is not each for each in hidden)]
    return torch.compile(torch.optim.Muon(hidden, lr=request["rate"], weight_decay=0).step), others


def rate_at(step, request):
    steps, warmup = request["steps"], request["warmup"]
    if request.get("cosine") and step >= warmup:
        return request["rate"] * (0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup)))
    return request["rate"] * min(1, step / warmup, (steps - step) / max(1, int(0.2 * steps)))


def train(request, models):
    """Train from new weights. A model is kept for each shape, so that it is compiled once."""
    device, steps, key = request["device"], request["steps"], json.dumps(request["model"])
    if key not in models:
        model = Model(**request["model"]).to(device)
        muon = make_muon(model, request) if "muon" in request else (lambda: None, list(model.parameters()))
        models[key] = model, torch.compile(model, dynamic=False) if request["mode"] == "compiled" else model, *muon
    model, for_training, muon_step, for_adamw = models[key]  # validation is too short to repay compiling it
    torch.manual_seed(0)
    for weights in model.parameters():
        nn.init.normal_(weights, std=0.02) if weights.ndim > 1 else nn.init.ones_(weights)
    optimizer = torch.optim.AdamW(for_adamw, betas=(0.9, 0.95), weight_decay=0.01, fused=True)
    batches = torch.from_numpy(np.array(np.load(request["batches"], mmap_mode="r")[:steps])).long().to(device)
    precision, began = torch.autocast(device, torch.bfloat16, enabled=device == "cuda"), 0.0
    for step in range(steps):
        if step == 1:  # the first step allocates, and compiles
            began = synchronised_clock(device)
        optimizer.param_groups[0]["lr"] = rate_at(step, request)
        with precision:
            loss = for_training(batches[step % len(batches)])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        muon_step()
        optimizer.step()
        model.zero_grad()
    answer = {"steps_per_second": (steps - 1) / (synchronised_clock(device) - began)}
    if "validation" in request:
        rows = torch.from_numpy(np.load(request["validation"])).long().to(device)
        with torch.no_grad(), precision:
            answer["loss"] = float(np.mean([model(part).item() for part in rows.split(batches.shape[1])]))
    torch.cuda.empty_cache()  # the contenders share the GPU
    return answer


def synchronised_clock(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_flush_denormal(True)  # as XLA does; denormal numbers would slow a CPU down
    torch._dynamo.config.recompile_limit = 64  # or a ninth shape would be left uncompiled
    kept = {}
    for line in sys.stdin:
        print(json.dumps(train(json.loads(line), kept)), flush=True)
