"""Converting rotary position embedding (RoPE) settings between GGUF and transformers."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..entries import Entry
from ..errors import brief
from ..files.fields import NUMBER, field, positive
from .families import Family
from .settings import Settings

# Tensors with a divisor for each frequency.
_FACTORS = "rope_freqs.weight"
_LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
TENSORS = (_FACTORS, *_LONGROPE.values())

_DIMS, _LOCAL_BASE, _ATTENTION = "rope.dimension_count", "rope.freq_base_swa", "rope.scaling.attn_factor"
_TRUNCATE = "rope.scaling.yarn_truncate"  # our own key, for a model that differs from the rest of its family
_BASE, _TYPE, _FACTOR, _ORIGINAL = (
    f"rope.{key}" for key in ("freq_base", "scaling.type", "scaling.factor", "scaling.original_context_length")
)
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"beta_fast": 32, "beta_slow": 1, "mscale": None}
_ORIGINAL_NAME = "original_max_position_embeddings"
_LARGEST_HEAD = 1 << 16


class Rope(NamedTuple):
    keys: Settings
    tensors: Mapping[str, Tensor] = {}


def _number(record: Mapping[str, Any], key: str, *default: float) -> float:
    value = field(record, key, NUMBER, *default)
    if not 0 < value < 1e30:
        raise ValueError(f"{brief(key)} is {brief(value)}, not a positive number")
    return float(value)


def _llama3_factors(base: float, head_size: int, scaling: Mapping[str, Any]) -> Tensor:
    """Llama 3's RoPE scaling: 1 for short wavelengths, `factor` for long ones, and interpolated in between."""
    factor, (low, high, context) = _number(scaling, "factor"), (_number(scaling, key) for key in _LLAMA3)
    exponents = torch.arange(0, head_size, 2, dtype=torch.float64, device="cpu") / head_size
    turns = context / (2 * math.pi) * base**-exponents
    blend = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 / ((1 - blend) / factor + blend)).float()


def _factors_to_gguf(scaling: Mapping[str, Any], key: str, dims: int) -> Tensor:
    values = field(scaling, key, list)
    if len(values) != dims // 2 or not all(type(value) in NUMBER and 0 < value < 1e30 for value in values):
        raise ValueError(f"{brief(key)} is {brief(values)}, not a list of {dims // 2} positive numbers")
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _kind(scaling: Mapping[str, Any]) -> str:
    return field(scaling, "rope_type", str, field(scaling, "type", str, "default"))


def _yarn_attention(factor: float) -> float:
    """What YaRN multiplies queries and keys by. In llama.cpp the key `attn_factor` comes on top of that."""
    return 1 + 0.1 * math.log(max(factor, 1))


def _attention_keys(family: Family, factor: float) -> Settings:
    if math.isclose(factor, 1, rel_tol=1e-6):
        return {}
    if family.has_local_rope:
        raise ValueError("llama.cpp applies its rope's attention factor in every layer, and transformers does not")
    return {_ATTENTION: factor}


def to_gguf(family: Family, config: Mapping[str, Any]) -> Rope:
    scaling = field(config, "rope_scaling", dict, None) or field(config, "rope_parameters", dict, {})
    keys: Settings = {}
    if family.has_local_rope:
        local = field(scaling, "sliding_attention", dict, {})
        if _kind(local) != "default":
            raise ValueError("llama.cpp would not scale the rope of its layers with a sliding window")
        keys[_LOCAL_BASE] = _number(local, "rope_theta", _number(config, "rope_local_base_freq", 10000))
        scaling = field(scaling, "full_attention", dict, scaling)
    keys[_BASE] = base = _number(scaling, "rope_theta", _number(config, "rope_theta", 10000))
    share = _number(scaling, "partial_rotary_factor", _number(config, "partial_rotary_factor", 1))
    kind = _kind(scaling) if share == 1 or (share < 1 and family.has_longrope) else "partial"
    keys[_DIMS] = dims = int(config["head_dim"] * share)
    if family.has_longrope:
        keys[_ORIGINAL] = positive(config, _ORIGINAL_NAME)
        if kind in ("longrope", "su", "yarn"):  # transformers takes the last two as old names for the first
            return _longrope_to_gguf(config, scaling, keys, dims)
    if kind == "default":
        return Rope(keys)
    if kind == "linear":
        return Rope(keys | {_TYPE: kind, _FACTOR: _number(scaling, "factor")})
    truncates = field(scaling, "truncate", bool, True)
    is_usual = all(scaling.get(key) in (None, usual) for key, usual in _YARN.items())
    if kind == "yarn" and is_usual and truncates in (True, family.truncates_yarn):
        context = positive(scaling, _ORIGINAL_NAME, config["max_position_embeddings"])
        keys |= {_TYPE: kind, _FACTOR: _number(scaling, "factor"), _ORIGINAL: context}
        usual = _yarn_attention(_number(scaling, "factor"))
        keys |= _attention_keys(family, _number(scaling, "attention_factor", usual) / usual)
        return Rope(keys if truncates == family.truncates_yarn else keys | {_TRUNCATE: truncates})
    if kind == "llama3" and family.has_rope_factors and dims <= _LARGEST_HEAD:
        return Rope(keys, {_FACTORS: _llama3_factors(base, dims, scaling)})
    is_plain = scaling.get("attention_factor") and scaling.get("short_factor") == scaling.get("long_factor")
    if kind == "longrope" and family.has_rope_factors and is_plain:
        keys |= _attention_keys(family, _number(scaling, "attention_factor"))
        return Rope(keys, {_FACTORS: _factors_to_gguf(scaling, "long_factor", dims)})
    raise ValueError(f"its rope of type {brief(kind)} cannot be written as GGUF")


def _longrope_to_gguf(config: Mapping[str, Any], scaling: Mapping[str, Any], keys: Settings, dims: int) -> Rope:
    original = config[_ORIGINAL_NAME]
    stretch = _number(scaling, "factor", config["max_position_embeddings"] / original)
    usual = math.sqrt(1 + math.log(stretch, original)) if stretch > 1 and original > 1 else 1
    tensors = {name: _factors_to_gguf(scaling, key, dims) for key, name in _LONGROPE.items()}
    return Rope(keys | {_ATTENTION: _number(scaling, "attention_factor", usual)}, tensors)


def _factors_from_gguf(tensors: Mapping[str, Entry], name: str, dims: int) -> Tensor:
    stored = tensors.get(name)
    if not stored or stored.shape != (dims // 2,) or stored.dtype != torch.float32 or stored.layout or not stored.numel:
        raise ValueError(f"{name} is not {dims // 2} float32 values")
    return stored.read()


def from_gguf(family: Family, keys: Mapping[str, Any], tensors: Mapping[str, Entry], head_size: int) -> dict[str, Any]:
    """Entries for config.json, under the names that old and new releases of transformers read.

    `tensors` are those of `TENSORS` that the file has.
    """
    config: dict[str, Any] = {"rope_theta": _number(keys, _BASE, 10000)}
    dims = positive(keys, _DIMS, head_size)
    if dims != head_size:
        if dims > head_size or not family.has_longrope:
            raise ValueError("its heads and its rope differ in size")
        share = dims / head_size  # transformers multiplies by this and rounds down
        config["partial_rotary_factor"] = share if int(head_size * share) == dims else math.nextafter(share, 1)
    if family.has_local_rope:
        config["rope_local_base_freq"] = _number(keys, _LOCAL_BASE, 10000)
    elif family.window_period and _number(keys, _LOCAL_BASE, config["rope_theta"]) != config["rope_theta"]:
        raise ValueError(f"its layers with a sliding window have a rope of their own, unlike {family.title}'s")
    if family.has_longrope:
        config[_ORIGINAL_NAME] = positive(keys, _ORIGINAL, keys["context_length"])
    scaling = _scaling_from_gguf(family, keys, tensors, config["rope_theta"], dims)
    if scaling is None and "rope_parameters" in family.defaults:
        scaling = {"rope_type": "default"}
    return config | ({"rope_scaling": scaling} if scaling else {})


def _scaling_from_gguf(
    family: Family, keys: Mapping[str, Any], tensors: Mapping[str, Entry], base: float, dims: int
) -> dict[str, Any] | None:
    kind = field(keys, _TYPE, str, "linear")
    factor = field(keys, _FACTOR, NUMBER, None) or field(keys, "rope.scale_linear", NUMBER, None) or 1
    is_scaled = kind != "none" and factor != 1
    if kind not in ("none", "linear", "yarn", "longrope") or (is_scaled and (tensors or kind == "longrope")):
        raise ValueError(f"its rope scaling of type {brief(kind)} is not supported")
    if tensors.keys() - {_FACTORS}:
        if _FACTORS in tensors or not family.has_longrope:
            raise ValueError("its rope scaling of type 'longrope' is not supported")
        scaling = {key: _factors_from_gguf(tensors, name, dims).tolist() for key, name in _LONGROPE.items()}
        return {"rope_type": "longrope", "attention_factor": _number(keys, _ATTENTION, 1), **scaling}
    attention = _number(keys, _ATTENTION, 1)
    has_attention = bool(_attention_keys(family, attention))
    divisors = None
    if tensors:
        factors = _factors_from_gguf(tensors, _FACTORS, dims)
        llama3 = {"rope_type": "llama3", "factor": round(float(factors.max()), 4), **_LLAMA3}
        if not has_attention and torch.allclose(_llama3_factors(base, dims, llama3), factors, rtol=1e-5):
            return llama3
        divisors = factors.tolist()
    elif has_attention and not (is_scaled and kind == "yarn"):
        if dims > _LARGEST_HEAD:
            raise ValueError(f"its heads have {dims} dims, more than the limit of {_LARGEST_HEAD}")
        divisors = [float(factor) if is_scaled else 1.0] * (dims // 2)
    if divisors:  # of transformers' types, only LongRoPE takes any divisors and any attention factor
        plain = {"rope_type": "longrope", "factor": 1.0, "attention_factor": attention}
        return {**plain, **dict.fromkeys(_LONGROPE, divisors), _ORIGINAL_NAME: keys["context_length"]}
    if not is_scaled:
        return None
    result = {"rope_type": kind, "factor": float(factor)}
    if kind == "yarn":
        if has_attention:
            result["attention_factor"] = attention * _yarn_attention(factor)
        result[_ORIGINAL_NAME] = positive(keys, _ORIGINAL, keys["context_length"])
        if not field(keys, _TRUNCATE, bool, family.truncates_yarn):
            result["truncate"] = False
    return result
