"""The model families that GGUF files and transformers have in common. Each is a table of names and settings."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from gguf import MODEL_TENSOR, Keys

_T = MODEL_TENSOR
_LLM = Keys.LLM


class Experts(NamedTuple):
    """How transformers stores a mixture of experts. A model has them in two stacks, `gate_up_proj` and `down_proj`."""

    # What files call the block and each expert's gate, up and down projections. None if they hold the stacks too.
    apart: tuple[str, tuple[str, str, str]] | None
    # The stacks are [experts, in, out], with gate and up in alternate columns, rather than [experts, out, in].
    are_interleaved: bool = False


class Family(NamedTuple):
    title: str
    architecture: str  # general.architecture
    model_class: str
    modules: Mapping[str, MODEL_TENSOR]  # those of a layer, apart from its experts
    experts: Experts | None = None

    # Settings, by their names in config.json.
    sizes: Mapping[str, str] = {}  # each with its GGUF key, beside the sizes that every family has
    defaults: Mapping[str, object] = {}  # what transformers assumes for a setting that is left out
    fixed: Mapping[str, object] = {"hidden_act": "silu"}  # what llama.cpp always does, since GGUF has no key for it
    softcaps: Mapping[str, float | None] = {}  # each with what llama.cpp assumes if the key is missing
    biases: Mapping[str, MODEL_TENSOR] = {}  # flags, each with a tensor that has a bias if it is set

    # Every so many layers one has full attention, and the others a sliding window. With 0, all have the window.
    window_period: int | None = None
    # Gemma scales queries by its head size, but its 27B models by hidden size / heads. llama.cpp goes by their depth.
    depth_of_27b: int | None = None
    norms_add_one: bool = False  # transformers multiplies by 1 + weight, and GGUF stores that sum
    # Whether llama.cpp applies all of NVFP4's outer scales, does so only in recent builds, or loads and ignores some.
    outer_scales: Literal["applied", "recent", "ignored"] = "applied"
    may_have_bias: tuple[MODEL_TENSOR, ...] = ()  # those for which both programs have one
    has_square_attention: bool = False  # llama.cpp takes the heads to fill the hidden size exactly

    interleaves_rope: bool = False  # llama.cpp rotates adjacent rows of q and k, and transformers a head's two halves
    has_rope_factors: bool = False  # a divisor for each frequency, as in Llama 3.1
    has_longrope: bool = False  # divisors for short and for long contexts, and RoPE on a part of each head
    has_local_rope: bool = False  # layers with a sliding window have a base of their own, and no scaling
    truncates_yarn: bool = True  # whether the published models round the ends of YaRN's ramp, as llama.cpp always does


_QKV = (_T.ATTN_Q, _T.ATTN_K, _T.ATTN_V)
_OUTPUT = {"input_layernorm": _T.ATTN_NORM, "self_attn.o_proj": _T.ATTN_OUT}
_ATTENTION = _OUTPUT | {"self_attn.q_proj": _T.ATTN_Q, "self_attn.k_proj": _T.ATTN_K, "self_attn.v_proj": _T.ATTN_V}
_HEAD_NORMS = {"self_attn.q_norm": _T.ATTN_Q_NORM, "self_attn.k_norm": _T.ATTN_K_NORM}
_MLP_NORM = {"post_attention_layernorm": _T.FFN_NORM}
_MLP = {"mlp.gate_proj": _T.FFN_GATE, "mlp.up_proj": _T.FFN_UP, "mlp.down_proj": _T.FFN_DOWN}
_ROUTER = {"mlp.gate": _T.FFN_GATE_INP}
_GEMMA_NORMS = {
    "post_attention_layernorm": _T.ATTN_POST_NORM,
    "pre_feedforward_layernorm": _T.FFN_PRE_NORM,
    "post_feedforward_layernorm": _T.FFN_POST_NORM,
}
_EXPERT_COUNTS = {"num_local_experts": _LLM.EXPERT_COUNT, "num_experts_per_tok": _LLM.EXPERT_USED_COUNT}
_QWEN = {"hidden_act": "silu", "use_sliding_window": False}
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}
_GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2_SOFTCAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}

_LLAMA = Family(
    "Llama",
    "llama",
    "LlamaForCausalLM",
    _ATTENTION | _MLP_NORM | _MLP,
    biases={"attention_bias": _T.ATTN_Q, "mlp_bias": _T.FFN_UP},
    may_have_bias=(*_QKV, _T.ATTN_OUT, *_MLP.values()),
    interleaves_rope=True,
    has_rope_factors=True,
)

# By model_type. A file is read as the first family that has its architecture, and experts if the file has them.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA._replace(title="Mistral"),
    "mixtral": _LLAMA._replace(
        title="Mixtral",
        model_class="MixtralForCausalLM",
        modules=_ATTENTION | _MLP_NORM | _ROUTER,
        experts=Experts(("block_sparse_moe", ("w1", "w3", "w2"))),
        sizes=_EXPERT_COUNTS,
        defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8},
        biases={},
        may_have_bias=(),
    ),
    "qwen2": Family(
        "Qwen2",
        "qwen2",
        "Qwen2ForCausalLM",
        _LLAMA.modules,
        fixed=_QWEN,
        outer_scales="recent",
        may_have_bias=_QKV,
        has_square_attention=True,
    ),
    "qwen3": Family(
        "Qwen3",
        "qwen3",
        "Qwen3ForCausalLM",
        _ATTENTION | _HEAD_NORMS | _MLP_NORM | _MLP,
        defaults={"head_dim": 128},
        fixed=_QWEN,
        biases={"attention_bias": _T.ATTN_Q},
    ),
    "qwen3_moe": Family(
        "Qwen3-MoE",
        "qwen3moe",
        "Qwen3MoeForCausalLM",
        _ATTENTION | _HEAD_NORMS | _MLP_NORM | _ROUTER,
        Experts(("mlp", ("gate_proj", "up_proj", "down_proj"))),
        sizes={
            "num_experts": _LLM.EXPERT_COUNT,
            "num_experts_per_tok": _LLM.EXPERT_USED_COUNT,
            "moe_intermediate_size": _LLM.EXPERT_FEED_FORWARD_LENGTH,
        },
        defaults={"norm_topk_prob": False, "num_key_value_heads": 4},
        fixed=_QWEN | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        biases={"attention_bias": _T.ATTN_Q},
    ),
    "gemma2": Family(
        "Gemma 2",
        "gemma2",
        "Gemma2ForCausalLM",
        _ATTENTION | _GEMMA_NORMS | _MLP,
        defaults=_GEMMA_DEFAULTS | _GEMMA2_SOFTCAPS,
        fixed=_GEMMA | {"tie_word_embeddings": True},
        softcaps=_GEMMA2_SOFTCAPS,
        window_period=2,
        depth_of_27b=46,
        norms_add_one=True,
        outer_scales="ignored",
    ),
    "gemma3_text": Family(
        "Gemma 3",
        "gemma3",
        "Gemma3ForCausalLM",
        _ATTENTION | _HEAD_NORMS | _GEMMA_NORMS | _MLP,
        defaults=_GEMMA_DEFAULTS | {"max_position_embeddings": 131072, "rope_theta": 1e6},
        fixed=_GEMMA | {"attn_logit_softcapping": None},
        softcaps={"final_logit_softcapping": None},
        window_period=6,
        depth_of_27b=62,
        norms_add_one=True,
        outer_scales="ignored",
        has_local_rope=True,
    ),
    "phi3": Family(
        "Phi-3",
        "phi3",
        "Phi3ForCausalLM",
        _OUTPUT
        | _MLP_NORM
        | {"self_attn.qkv_proj": _T.ATTN_QKV, "mlp.gate_up_proj": _T.FFN_UP, "mlp.down_proj": _T.FFN_DOWN},
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        window_period=0,
        outer_scales="ignored",
        has_square_attention=True,
        has_longrope=True,
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "gpt-oss",
        "GptOssForCausalLM",
        _ATTENTION
        | {
            "post_attention_layernorm": _T.ATTN_POST_NORM,
            "self_attn.sinks": _T.ATTN_SINKS,
            "mlp.router": _T.FFN_GATE_INP,
        },
        Experts(None, are_interleaved=True),
        sizes=_EXPERT_COUNTS | {"intermediate_size": _LLM.EXPERT_FEED_FORWARD_LENGTH},
        defaults={
            "head_dim": 64,
            "num_key_value_heads": 8,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32.0,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        fixed={"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True, "tie_word_embeddings": False},
        window_period=2,
        outer_scales="ignored",
        may_have_bias=(*_QKV, _T.ATTN_OUT, _T.FFN_GATE_INP, _T.FFN_GATE_EXP, _T.FFN_UP_EXP, _T.FFN_DOWN_EXP),
        truncates_yarn=False,
    ),
}
# Multimodal models, each with the model_type of its `text_config`. GGUF holds their language model alone.
MULTIMODAL = {"gemma3": "gemma3_text"}

WAY_OUT = f"use a model of one of the families {', '.join(each.title for each in FAMILIES.values())}"


def model_type_of(architecture: object, has_experts: bool) -> str | None:
    """The key in `FAMILIES` for a GGUF file, or None."""
    matches = (name for name, each in FAMILIES.items() if each.architecture == architecture)
    return next((name for name in matches if bool(FAMILIES[name].experts) == has_experts), None)
