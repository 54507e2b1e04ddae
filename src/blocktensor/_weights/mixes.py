"""llama.cpp's mixes, such as Q4_K_M: one K-quant for most weights, and more bits for those that matter most.

A weight's role follows from its name, in transformers or in GGUF. The tests compare the choices with llama-quantize's.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Rule = Callable[[int, int], str]  # from a layer's index and the number of layers to a format


class Matrix(NamedTuple):
    names: Sequence[str]  # several if it is tied
    shape: Sequence[int] = ()  # empty if it is not known


class Mix(NamedTuple):
    name: str
    base: str
    value: Rule  # the attention's v projection, alone or fused with q and k
    down: Rule  # the MLP's down projection
    attention_output: str


def _favouring(base: str) -> Rule:
    """Q6_K for the first and the last eighth of the layers, and for every third layer between them."""

    def rule(layer: int, count: int) -> str:
        first = count // 8
        return "q6_k" if layer < first or layer >= 7 * count // 8 or (layer - first) % 3 == 2 else base

    return rule


def _leading(layers: Callable[[int], int]) -> Rule:
    """Q5_K for the first layers, and Q4_K for the others."""
    return lambda layer, count: "q5_k" if layer < layers(count) else "q4_k"


MIXES = {
    mix.name: mix
    for mix in (
        Mix("q3_k_m", "q3_k", _leading(lambda count: 2), _leading(lambda count: count // 16), "q4_k"),
        Mix("q4_k_s", "q4_k", _leading(lambda count: 4), _leading(lambda count: count // 8), "q4_k"),
        Mix("q4_k_m", "q4_k", _favouring("q4_k"), _favouring("q4_k"), "q4_k"),
        Mix("q5_k_m", "q5_k", _favouring("q5_k"), _favouring("q5_k"), "q5_k"),
    )
}
# What a budget in bits chooses from, in memory and for GGUF. ggml's types have the least error for their size.
BUDGET_FORMATS = ("q2_k", "q3_k", "iq4_xs", "iq4_nl", "q4_k", "q5_0", "q5_k", "q5_1", "q6_k", "q8_0")
# GGUF needs whole super-blocks of 256 in a row. For other widths, llama.cpp takes these formats with blocks of 32.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}

_ROLES = {
    role: re.compile(rf"(.*\.)?({modules})(\.weight)?")
    for role, modules in {
        "head": r"lm_head|embed_out|^output",
        "embedding": r"embed_tokens|embed_in|wte|word_embeddings|token_embd",
        "value": r"v_proj|qkv_proj|kv_b_proj|c_attn|query_key_value|Wqkv|attn_v|attn_qkv",
        "key": r"k_proj|attn_k",
        "attention output": r"o_proj|out_proj|attn\.c_proj|attention\.dense|attn_output",
        "down": r"down_proj|w2|fc2|mlp\.c_proj|dense_4h_to_h|ffn_down(_exps)?",
        "dense": r"gate|router|shared_expert_gate|wpe|embed_positions|ffn_gate_inp",  # routers and positions
    }.items()
}
_LAYER = re.compile(r"(.*?)\.(\d{1,9})\.")
_EXPERT = re.compile(r"\.experts\.(\d{1,9})\.")
_DEPTH_OF_70B = 80


def _role(matrix: Matrix) -> str | None:
    return next((role for role, pattern in _ROLES.items() if any(map(pattern.fullmatch, matrix.names))), None)


def _expert_count(matrices: Sequence[Matrix]) -> int:
    stacked = (each.shape[0] for each in matrices if len(each.shape) == 3)
    apart = (int(match[1]) + 1 for each in matrices if (match := _EXPERT.search(each.names[0])))
    return max((*stacked, *apart), default=0)


def _layers(matrices: Sequence[Matrix]) -> list[tuple[int, int]]:
    """The layer of each matrix, and the number of layers. A model may have several lists, as for vision and text."""
    matches = [_LAYER.match(each.names[0]) for each in matrices]
    counts: dict[str, int] = {}
    for match in filter(None, matches):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    return [(int(match[2]), counts[match[1]]) if match else (0, 1) for match in matches]


def formats_for(mix: Mix, matrices: Sequence[Matrix]) -> list[str | None]:
    """The format for each of a model's matrices, or None for one that stays dense. Pass them all, skipped or not."""
    roles = list(map(_role, matrices))
    by_role: Mapping[str | None, str | None] = {
        "head": "q6_k",
        "embedding": mix.base if "head" in roles else "q6_k",  # it is the head too
        "attention output": mix.attention_output,
        "dense": None,
    }
    if _expert_count(matrices) == 8:  # in Mixtral, attention is so small a share that more bits there cost little
        by_role = {**by_role, "value": "q8_0", "key": "q8_0", "attention output": "q5_k"}

    def choose(matrix: Matrix, role: str | None, layer: int, count: int) -> str | None:
        if role in by_role or role not in ("value", "down"):
            return by_role.get(role, mix.base)
        if role == "down":
            return mix.down(layer, count)
        # Likewise for v in a 70B model, where eight query heads share each KV head.
        is_70b = count == _DEPTH_OF_70B and len(set(matrix.shape)) != 1
        return "q5_k" if (name := mix.value(layer, count)) == "q4_k" and is_70b else name

    return [choose(each, role, *place) for each, role, place in zip(matrices, roles, _layers(matrices), strict=True)]
