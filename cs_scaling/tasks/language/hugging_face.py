"""Our transformer as one of Hugging Face's families. Multipliers are folded into the weights."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import numpy as np

from cs_scaling.config.families import FAMILIES
from cs_scaling.config.training import TrainingConfig
from cs_scaling.config.transformer import TransformerConfig
from cs_scaling.errors import InputError
from cs_scaling.models.options import Span
from cs_scaling.tasks.language.phases import validation_shape
from cs_scaling.tasks.language.tensor_names import tensor_names

Tensors = dict[str, np.ndarray]


def family_of(model: TransformerConfig) -> str:
    """The one that it came from or, failing that, the first that has all its parts; or else the nearest."""
    return min(filter(None, [model.family, *FAMILIES]), key=lambda name: len(list(_lacking(model, name))))


def _lacking(model: TransformerConfig, name: str) -> Iterator[str]:
    family = FAMILIES[name]
    if family.has_experts != (model.experts > 1):
        yield from ["num_experts"] * len(FAMILIES)  # outweighs any other difference
    has = vars(model) | {"qkv_bias": model.qkv_bias and not model.attention_bias}
    yield from (field for field, value in family.fixed.items() if has[field] != value)
    if model.sliding_window and family.windows == "never":
        yield "sliding_window"
    if model.sliding_window and family.windows == "all layers" and model.long_layers:
        yield "long_window_layers"


def obstacles(config: TrainingConfig) -> list[str]:
    """Each option that no family can express, and why."""
    model, spans, found = _transformer(config), _layer_spans(config), []
    if model.logit_cap:
        found.append("model.logit_cap: no family has a cap on its logits.")
    nearest = family_of(model)
    found += [f"model.{name}: the nearest family, {nearest}, differs in it." for name in _lacking(model, nearest)]
    seq_len, is_staged = validation_shape(config).seq_len, config.stages and config.stages.has_windows
    if is_staged and any(span.window is not None and span.window < seq_len - 1 for span in spans):
        found.append("stages.stages.windows: its layers attend within windows shorter than the sequence.")
    elif not np.allclose([span.frequencies for span in spans], model.initial_span().frequencies, rtol=1e-12, atol=0):
        found.append("stages.stages.windows: they changed in training, which moved the rotary frequencies.")
    return found


def model_config(config: TrainingConfig, vocab_size: int, end_of_text: int | None) -> dict[str, Any]:
    """The contents of config.json."""
    model = _transformer(config)
    family = FAMILIES[name := family_of(model)]
    return {
        "architectures": [family.architecture],
        "model_type": name,
        "vocab_size": model.table_rows(vocab_size),
        "hidden_size": model.hidden_size,
        "intermediate_size": model.active_mlp_size,
        "num_hidden_layers": model.num_hidden_layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.key_value_heads,
        "head_dim": model.head_dim,
        "hidden_act": "silu",
        **{bias: getattr(model, bias) for bias in ("attention_bias", "mlp_bias") if bias not in family.fixed},
        **_window_keys(model, name),
        **_expert_keys(model, name),
        "max_position_embeddings": _context_length(config),
        "rope_theta": model.rope_theta,
        **({"rope_scaling": model.rope_scaling.in_use()} if model.rope_scaling else {}),
        "rms_norm_eps": model.rms_norm_eps,
        "tie_word_embeddings": _ends_tied(config),
        "bos_token_id": None,  # Llama's default would name a token that means something else here
        "eos_token_id": end_of_text,
        "torch_dtype": "float32",
    }


def _context_length(config: TrainingConfig) -> int:
    return max(getattr(config.model, "max_position_embeddings", None) or 0, validation_shape(config).seq_len)


def _window_keys(model: TransformerConfig, name: str) -> dict[str, Any]:
    windows, keys = FAMILIES[name].windows, {"sliding_window": model.sliding_window}
    if windows == "never":
        return {}
    if not name.startswith("qwen"):
        return keys
    if not model.sliding_window:
        return {"use_sliding_window": False}
    is_full = [layer in model.long_layers for layer in range(model.num_hidden_layers)]
    by_layer = {
        "max_window_layers": len(list(takewhile(bool, is_full))),
        "layer_types": ["full_attention" if full else "sliding_attention" for full in is_full],
    }
    return keys | {"use_sliding_window": True} | (by_layer if windows == "later layers" else {})


def _expert_keys(model: TransformerConfig, name: str) -> dict[str, Any]:
    if model.experts == 1:
        return {}
    keys = {"num_experts_per_tok": model.num_experts_per_tok, "router_aux_loss_coef": model.router_aux_loss_coef}
    if name == "mixtral":
        return keys | {"num_local_experts": model.experts, "intermediate_size": model.expert_size}
    own = {"num_experts": model.experts, "moe_intermediate_size": model.expert_size}
    return keys | own | {"norm_topk_prob": model.norm_topk_prob}


def tensors(config: TrainingConfig, weights: Mapping[str, np.ndarray], vocab_size: int) -> Tensors:
    """The weights under their names there: a layer at a time, outputs before inputs, and without the padding."""
    model, found = _transformer(config), {}
    of_rope = model.rope_scaling.sharpness if model.rope_scaling else 1
    sharpness = [span.scale * math.sqrt(model.head_dim) / of_rope for span in _layer_spans(config)]
    queries = ("query_norm",) if model.qk_norm else ("query", "query_bias")
    for path, names in tensor_names(model, family_of(model), _ends_tied(config)).items():
        for index, name in np.ndenumerate(names):
            array, part = weights[path][index], path.rpartition("/")[2]
            if part in ("embedding", "head"):
                found[name] = array[: model.table_rows(vocab_size)]
            elif part == "final_norm":  # muP's multiplier goes here, since the head may also be the embedding
                found[name] = array / model.width_multiple
            elif part in queries:
                found[name] = sharpness[index[0]] * array.T
            else:
                found[name] = array.T / model.depth_multiple if part.startswith(("output", "down")) else array.T
    return {name: np.ascontiguousarray(array, np.float32) for name, array in found.items()}


def tokenizer_files(definition: str, end_of_text: int | None, config: TrainingConfig) -> dict[str, str]:
    """A tokenizer that gives the ids which the run was trained on, by file name."""
    from tokenizers import Tokenizer

    # Training put no marker before or after a text, whatever the tokenizer's own template would add.
    bare = json.dumps(json.loads(definition) | {"post_processor": None})
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": _context_length(config),
        "clean_up_tokenization_spaces": False,
    }
    if end_of_text is not None and (name := Tokenizer.from_str(bare).id_to_token(end_of_text)):
        settings["eos_token"] = name
    return {"tokenizer.json": bare, "tokenizer_config.json": json.dumps(settings, indent=2)}


def _transformer(config: TrainingConfig) -> TransformerConfig:
    if type(config.model) is not TransformerConfig:  # a subclass may have replaced any part
        raise InputError(f"Only a model of kind: transformer can be exported, and this one is {config.model.kind}.")
    return config.model


def _ends_tied(config: TrainingConfig) -> bool:
    return _transformer(config).tie_word_embeddings and not config.unties


def _layer_spans(config: TrainingConfig) -> list[Span]:
    """How each layer attended when the run was scored."""
    model, (short, long) = _transformer(config), validation_shape(config).spans
    return [long if layer in model.long_layers else short for layer in range(model.num_hidden_layers)]
