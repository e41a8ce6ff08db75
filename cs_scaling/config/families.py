"""The keys of a Hugging Face config.json, as the fields of our transformer."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from cs_scaling.config.base import Config, Count, Whole
from cs_scaling.config.rope import RopeScaling
from cs_scaling.io.files import Stamp, read_text, stamp, typed_path
from cs_scaling.io.json_records import parse_json

FamilyName = Literal["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"]
MAX_BYTES = 1_000_000


@dataclass(frozen=True)
class Family:
    """One of the architectures in `transformers`."""

    architecture: str
    defaults: Mapping[str, object]
    """What it takes for a key that is left out, where we would take something else."""
    fixed: Mapping[str, object] = field(default_factory=dict)
    """Our fields that its code settles, and that its config.json therefore lacks."""
    windows: Literal["never", "all layers", "later layers"] = "never"

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.defaults


class Proportions(Config):
    """A published model's shape. `intermediate_size` is that of all the experts that one token passes through."""

    hidden_size: Count
    num_hidden_layers: Count
    head_dim: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    intermediate_size: Count
    long_window_layers: tuple[Whole, ...] = ()


_PLAIN = {"qk_norm": False, "qkv_bias": False, "attention_bias": False, "mlp_bias": False}
_NORMED = {"qk_norm": True, "qkv_bias": False, "mlp_bias": False}
_ROUTED = {"router_aux_loss_coef": 0.001, "router_z_loss_coef": 0}
FAMILIES: dict[str, Family] = {
    "llama": Family("LlamaForCausalLM", {}, {"qk_norm": False, "qkv_bias": False}),
    "mistral": Family("MistralForCausalLM", {"num_key_value_heads": 8, "sliding_window": 4096}, _PLAIN, "all layers"),
    "qwen2": Family("Qwen2ForCausalLM", {"sliding_window": 4096}, _PLAIN | {"qkv_bias": True}, "later layers"),
    "qwen3": Family("Qwen3ForCausalLM", {"head_dim": 128, "sliding_window": 4096}, _NORMED, "later layers"),
    "mixtral": Family(
        "MixtralForCausalLM",
        _ROUTED | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8},
        _PLAIN | {"norm_topk_prob": True},
        "all layers",
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _ROUTED
        | {"num_key_value_heads": 4, "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 768, "norm_topk_prob": False},
        _NORMED,
        "all layers",
    ),
}

_WITHOUT_EFFECT = re.compile(
    r"_.*|\w+_token_id|transformers[_.].*|unsloth_.*|torch_dtype|use_cache|pretraining_tp|is_llama_config|return_dict"
    r"|output_(router_logits|attentions|hidden_states)|(max|min)_length|id2label|label2id|problem_type|attn_implementation"
    r"|do_sample|temperature|top_[kp]|repetition_penalty|num_beams|max_new_tokens"
)
_ONLY_AT: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "router_jitter_noise": (0,),
    "partial_rotary_factor": (1,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([], ()),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "is_encoder_decoder": (False,),
    "chunk_size_feed_forward": (0,),
}
"""Keys whose effect we lack, and the values at which they have none."""
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
THEIR_KEYS = {"config", "model_type", "architectures", "hidden_act"}


def has_their_keys(given: Mapping[str, Any], ours: Collection[str] = ()) -> bool:
    return any(key in given and key not in ours for key in THEIR_KEYS)


def as_our_fields(given: Mapping[str, Any], ours: Collection[str], folder: Path | None) -> dict[str, Any]:
    """A model's keys, with those of any config.json made ours. Keys beside `config` overrule its file's."""
    if not has_their_keys(given, ours):
        return dict(given)
    keys = {key: value for key, value in given.items() if key != "config"}
    if (path := given.get("config")) is not None:
        if not isinstance(path, str | Path):
            raise ValueError("config is the path of a config.json; to paste its keys, put them directly under model")
        saved = read_config((folder or Path.cwd()) / typed_path(path))
        if "rope_scaling" in given and isinstance(gathered := saved.get("rope_parameters"), Mapping):
            saved = saved | {"rope_parameters": {key: gathered.get(key) for key in _BESIDE_SCALING}}
        keys = {key: value for key, value in saved.items() if key != "dtype"} | keys  # there, how weights are stored
    name = _family_name(keys.pop("model_type", None), keys.pop("architectures", None))
    family = FAMILIES[name]
    if (experts := keys.pop("num_local_experts", None)) is not None:
        keys.setdefault("num_experts", experts)
    keys = {**family.defaults, **family.fixed, **_with_rope(keys), "family": name}
    if keys.get("dtype") == "float16":  # how its weights are stored; nothing here computes in that
        del keys["dtype"]
    if family.has_experts and (width := keys.pop("intermediate_size", None)) is not None:
        keys.setdefault("moe_intermediate_size", width)  # Qwen3's is for dense layers, of which it has none
    keys = _with_windows(keys, name)
    if path is not None and given.get("sliding_window") and not keys["sliding_window"]:
        cure = "remove it" if family.windows == "never" else "add use_sliding_window: true"
        raise ValueError(f"sliding_window does nothing in this {name} model; {cure}")
    for key, value in keys.items():
        if key not in ours and value is not None and not _WITHOUT_EFFECT.fullmatch(key):
            _refuse_an_effect(key, value, ours)
    return {key: value for key, value in keys.items() if key in ours and value is not None}


def read_config(path: Path) -> dict[str, Any]:
    """A config.json, given as itself or as its folder."""
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise ValueError(f"there is no file {path}; give the path of a config.json, or of its folder")
    return _parsed(path, stamp(path))


@lru_cache(maxsize=64)  # every run of a grid names the same few files
def _parsed(path: Path, _: Stamp) -> dict[str, Any]:
    if not isinstance(keys := parse_json(read_text(path, MAX_BYTES), path), dict) or "model_type" not in keys:
        raise ValueError(f"{path} has no model_type, so it is no Hugging Face config.json")
    return keys


def _family_name(model_type: object, architectures: object) -> str:
    if model_type is None and isinstance(architectures, list | tuple) and architectures:
        named = (name for name, family in FAMILIES.items() if family.architecture == architectures[0])
        model_type = next(named, architectures[0])
    if (name := str(model_type or "llama")) not in FAMILIES:
        raise ValueError(f"model_type {name!r} is none of {', '.join(FAMILIES)}; another needs a plug-in")
    return name


def _with_rope(keys: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 gathers the base and the scaling under `rope_parameters`."""
    scaling = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    scaling = scaling.in_use() if isinstance(scaling, RopeScaling) else scaling
    if not isinstance(scaling, Mapping) or not isinstance(gathered := keys.pop("rope_parameters", {}) or {}, Mapping):
        raise ValueError("rope_scaling and rope_parameters are mappings, such as {rope_type: linear, factor: 2}")
    scaling = {key: value for key, value in scaling.items() if value is not None}
    outer = {key: {**gathered, **scaling}.get(key) for key in _BESIDE_SCALING}
    scaling = {key: value for key, value in scaling.items() if key not in outer}
    if (kind := scaling.setdefault("rope_type", scaling.pop("type", "default"))) == "yarn":
        scaling.setdefault("original_max_position_embeddings", keys.get("max_position_embeddings"))
    outer = {key: value for key, value in outer.items() if value is not None}
    return outer | keys | {"rope_scaling": None if kind == "default" else scaling}


def _with_windows(keys: dict[str, Any], name: str) -> dict[str, Any]:
    """Our `long_window_layers` are those that ignore the sliding window."""
    kinds, first = keys.pop("layer_types", None), keys.pop("max_window_layers", 28)
    is_used = keys.pop("use_sliding_window", not name.startswith("qwen")) and FAMILIES[name].windows != "never"
    if not is_used or keys.get("sliding_window") is None:
        return keys | {"sliding_window": None}
    if FAMILIES[name].windows != "later layers":
        return keys | {"layer_types": kinds if kinds and kinds != ["sliding_attention"] * len(kinds) else None}
    if kinds is None:
        full = min(_count("num_hidden_layers", keys.get("num_hidden_layers")), _count("max_window_layers", first))
        return {"long_window_layers": list(range(min(full, 10_000)))} | keys
    if not isinstance(kinds, list) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise ValueError("layer_types must list full_attention or sliding_attention for each layer")
    return {"long_window_layers": [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]} | keys


def _count(key: str, value: object) -> int:
    try:
        return TypeAdapter(Whole).validate_python(value)
    except ValidationError:
        raise ValueError(f"with use_sliding_window, {key} must be a whole number, and is {value!r}") from None


def _refuse_an_effect(key: str, value: object, ours: Collection[str]) -> None:
    if key not in _ONLY_AT:
        near = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(key, ours, n=1, cutoff=0.85))
        raise ValueError(f"{key} is not supported.{near or ' If it has no effect on the model, set it to null'}")
    if value not in _ONLY_AT[key]:
        raise ValueError(
            f"{key}: {value!r} is not supported. Set it to {_ONLY_AT[key][0]!r} to train without its effect"
        )
