"""What our transformer costs, in closed form: its parameters, its FLOPs, and the memory of its activations."""

from dataclasses import replace

from cs_scaling.config.transformer_fields import TransformerFields
from cs_scaling.models.activations import Activations
from cs_scaling.models.options import mean_keys


def _matrix_params(model: TransformerFields) -> int:
    attention, router = 2 * (model.heads + model.key_value_heads) * model.head_dim, (model.experts > 1) * model.experts
    return model.num_hidden_layers * model.hidden_size * (attention + router + 3 * model.active_mlp_size)


def params_non_embedding(model: TransformerFields) -> int:
    vectors = 2 * model.hidden_size + (2 * model.head_dim if model.qk_norm else 0)
    vectors += sum(model.biases_of("attention").values()) + sum(model.biases_of("mlp").values())
    return _matrix_params(model) + model.num_hidden_layers * vectors + model.hidden_size


def params_total(model: TransformerFields, vocab_size: int) -> int:
    idle = model.expert_params // model.experts * (model.experts - model.num_experts_per_tok)
    embedding = (not model.tie_word_embeddings) * model.table_rows(vocab_size) * model.hidden_size
    return model.params(vocab_size) + idle + embedding


def flops_per_token(model: TransformerFields, vocab_size: int, seq_len: int, windows: tuple[int, int] | None) -> float:
    """Forward and backward: 6 per matrix weight, and 12 per unit of the heads for each key that a query sees."""
    short, long = (mean_keys(seq_len, window) for window in windows or (model.earlier_keys, None))
    n_long = len(model.long_layers)
    keys = n_long * long + (model.num_hidden_layers - n_long) * short
    matrices = _matrix_params(model) + model.table_rows(vocab_size) * model.hidden_size
    return 6.0 * matrices + 12.0 * (model.heads * model.head_dim) * keys


def activation_bytes(model: TransformerFields, seq_len: int, fused_attention: bool) -> float:
    queued = (model.experts > 1) * model.num_experts_per_tok * model.hidden_size
    per_token = (12 * model.hidden_size + queued + 4 * model.active_mlp_size) * (4 if model.dtype == "float32" else 2)
    return model.num_hidden_layers * seq_len * (per_token + (0 if fused_attention else 8 * model.heads * seq_len))


def activations(model: TransformerFields, seq_len: int, fused_attention: bool) -> Activations:
    """A layer keeps its queries, keys and values, the MLP's two products, and a fused attention's result."""
    unit, mlp = seq_len * (4 if model.dtype == "float32" else 2), 2 * model.active_mlp_size
    units = ((1 + fused_attention) * model.heads + 2 * model.key_value_heads) * model.head_dim + mlp
    scores = 0 if fused_attention else 5 * model.heads * seq_len**2
    found = Activations(model.hidden_size * unit, units * unit, scores)
    queued = model.num_experts_per_tok * model.hidden_size
    return replace(found, routed=mlp * unit, queued=queued * unit) if model.experts > 1 else found
