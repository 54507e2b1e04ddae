"""What llama.cpp demands of a model's tensors. The names here are GGUF's."""

from collections.abc import Mapping
from typing import Any

from gguf import MODEL_TENSOR, TENSOR_NAMES

from ..entries import Entry, leaf_of, module_of
from ..errors import brief
from ..target import Notes
from .families import Family

_T = MODEL_TENSOR
_MAX_LAYERS = _MAX_EXPERTS = 512


def _kind(name: str) -> str:
    """The same for every layer, as in `attn_q`."""
    return leaf_of(module_of(name))


def _shapes(family: Family, config: Mapping[str, Any], vocabulary: int) -> dict[str, tuple[int, ...]]:
    width, heads, head, experts = (config[k] for k in ("hidden_size", "num_attention_heads", "head_dim", "num_experts"))
    queries, keys = heads * head, (config.get("num_key_value_heads") or heads) * head
    inner = config["moe_intermediate_size" if "moe_intermediate_size" in family.sizes else "intermediate_size"]
    shapes: dict[tuple[MODEL_TENSOR, ...], tuple[int, ...]] = {
        (_T.TOKEN_EMBD, _T.OUTPUT): (vocabulary, width),
        (_T.OUTPUT_NORM, _T.ATTN_NORM, _T.ATTN_POST_NORM, _T.FFN_NORM, _T.FFN_POST_NORM): (width,),
        (_T.ATTN_Q,): (queries, width),
        (_T.ATTN_K, _T.ATTN_V): (keys, width),
        (_T.ATTN_QKV,): (queries + 2 * keys, width),
        (_T.ATTN_OUT,): (width, queries),
        (_T.ATTN_Q_NORM, _T.ATTN_K_NORM): (head,),
        (_T.ATTN_SINKS,): (heads,),
        (_T.FFN_GATE, _T.FFN_UP): (inner * (1 if _T.FFN_GATE in family.modules.values() else 2), width),
        (_T.FFN_DOWN,): (width, inner),
        (_T.FFN_GATE_INP,): (experts, width),
        (_T.FFN_GATE_EXP, _T.FFN_UP_EXP): (experts, inner, width),
        (_T.FFN_DOWN_EXP,): (experts, width, inner),
    }
    return {leaf_of(TENSOR_NAMES[kind]): shape for kinds, shape in shapes.items() for kind in kinds}


def check_config(family: Family, config: Mapping[str, Any]) -> None:
    """`config` is `completed`."""
    if family.has_square_attention and config["head_dim"] * config["num_attention_heads"] != config["hidden_size"]:
        raise ValueError(f"its head_dim is {config['head_dim']}, but llama.cpp's {family.title} has no such setting")
    if config["num_hidden_layers"] > _MAX_LAYERS or (family.experts and config["num_experts"] > _MAX_EXPERTS):
        raise ValueError(f"llama.cpp takes at most {_MAX_LAYERS} layers and {_MAX_EXPERTS} experts")


def checked(family: Family, config: Mapping[str, Any], tensors: Mapping[str, Entry], notes: Notes) -> dict[str, Entry]:
    """The tensors that llama.cpp loads. It refuses a file with any other, so this raises unless those are all zero."""
    shapes = _shapes(family, config, tensors["token_embd.weight"].shape[0])
    biased, result = {leaf_of(TENSOR_NAMES[each]) for each in family.may_have_bias}, {}
    for name, entry in tensors.items():
        if leaf_of(name) == "bias" and _kind(name) not in biased:
            if bool(entry.read().any()):
                raise ValueError(f"it has {brief(name)}, and llama.cpp's {family.title} has no such bias")
            notes.add("left out, as this bias is zero and llama.cpp has no place for it", name)
            continue
        shape = shapes[_kind(name)]
        shape = {"weight": shape, "bias": shape[:-1]}.get(leaf_of(name), entry.shape)
        if entry.shape != shape:
            raise ValueError(f"{brief(name)} has shape {list(entry.shape)}, but the config gives {list(shape)}")
        result[name] = entry
    return result


def nvfp4_note(family: Family, tensors: Mapping[str, Entry]) -> str:
    """Which llama.cpp runs a model that has NVFP4 weights."""
    if family.outer_scales == "ignored":
        cause = f"it ignores some of NVFP4's outer scales in {family.title}"
        return f"llama.cpp may run this file wrongly, as {cause}; for it, choose another format"
    has_mlp_bias = not family.experts and any(name.endswith(".ffn_up.bias") for name in tensors)
    if family.outer_scales == "recent" or has_mlp_bias:
        return (
            "llama.cpp may run this file wrongly: build 9222 misapplies NVFP4's outer scales in this model; "
            "use one as recent as that of llama-cpp-python 0.3.38, or choose another format"
        )
    return "NVFP4 needs a recent llama.cpp; use build 9222 or later"
