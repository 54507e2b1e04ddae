"""Which models `decoder.Decoder` may run in place of transformers' own forward pass.

The tables list what it is known to implement. With any other setting, module or hook, such as one that a later
transformers adds, generation falls back to transformers. That costs some speed, but never gives a wrong token.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..hf import internals
from ..quantize.activations import rounder_of
from .joining import is_joined_forward

# By model_type, the prefix of the family's classes.
_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "phi3": "Phi3",
    "gpt_oss": "GptOss",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
}
_MAX_HEAD_SIZE = 512
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The expected class of each submodule. {0} is the prefix of the model family's own classes.
_LAYER = r"model\.layers\.\d+"
_LINEAR = r"torch\.nn\.modules\.linear\.Linear"
_ACTIVATION = r"(transformers\.activations|torch\.nn\.modules\.activation)\.\w+"
_MODULES = {
    "": r"{0}ForCausalLM",
    "model": r"{0}(Text)?Model",
    r"model\.embed_tokens": r"torch\.nn\.modules\.sparse\.Embedding|{0}TextScaledWordEmbedding",
    r"model\.rotary_emb": r"{0}RotaryEmbedding",
    r"model\.layers": r"torch\.nn\.modules\.container\.ModuleList",
    _LAYER: r"{0}DecoderLayer",
    rf"{_LAYER}\.self_attn": r"{0}Attention",
    rf"{_LAYER}\.mlp": r"{0}(MLP|SparseMoeBlock)",
    rf"{_LAYER}\.mlp\.(act|activation|experts\.act)_fn": _ACTIVATION,
    rf"{_LAYER}\.mlp\.(gate|router)": r"{0}TopKRouter",
    rf"{_LAYER}\.mlp\.experts": r"{0}Experts",
    rf"{_LAYER}\.resid_(attn|mlp)_dropout": r"torch\.nn\.modules\.dropout\.Dropout",
    rf"{_LAYER}\.(self_attn\.([qkvo]|qkv)|mlp\.(gate|up|gate_up|down))_proj|lm_head": _LINEAR,
    rf"{_LAYER}\.(input|post_attention|(pre|post)_feedforward)_layernorm": r"{0}RMSNorm",
    rf"{_LAYER}\.self_attn\.[qk]_norm|model\.norm": r"{0}RMSNorm",
}

# Settings of the config that may have any value.
_CONFIG = {
    # These determine the modules, and the decoder reads them from there.
    *("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias", "tie_word_embeddings", "max_position_embeddings"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
    *("decoder_sparse_step", "mlp_only_layers", "dtype", "quantization_config", "hidden_activation"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping", "swiglu_alpha", "swiglu_limit"),
    # `_knows_config` looks at these, or at what transformers derives from them.
    *("num_hidden_layers", "rope_parameters", "layer_types", "sliding_window", "use_sliding_window"),
    *("max_window_layers", "model_type", "sliding_window_pattern", "use_bidirectional_attention"),
    *("original_max_position_embeddings", "partial_rotary_factor"),
    # These do not change the logits of a model in eval mode.
    *("architectures", "transformers_version", "id2label", "label2id", "problem_type", "chunk_size_feed_forward"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "use_cache", "return_dict", "pretraining_tp"),
    *("initializer_range", "attention_dropout", "router_aux_loss_coef", "router_jitter_noise"),
    *("resid_pdrop", "embd_pdrop", "cache_implementation"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    # Popular checkpoints carry these for other tools, and transformers does not read them.
    *("is_llama_config", "rope_interleaved", "transformers.js_config", "use_mrope", "unsloth_fixed", "unsloth_version"),
    *("auto_map", "experts_per_token", "initial_context_length", "sliding_window_size", "full_attn_mod"),
    *("interpolate_factor", "lm_head_bias"),
}
_FIXED_CONFIG = {"is_causal": True, "is_encoder_decoder": False}
# The frequencies of other RoPE types depend on the length of the sequence. `Runner` knows how those of LongRoPE do.
_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "longrope"}


def suits(model: Any) -> bool:
    """Whether `Decoder` gives what the model's forward pass does."""
    kinds = {(parameter.device.type, parameter.dtype) for parameter in model.parameters()}
    return (
        model.config.model_type in _FAMILIES
        and any(kinds == {("cpu", dtype)} for dtype in _DTYPES)
        and not any(hasattr(parameter, "device_mesh") for parameter in model.parameters())
        and not torch.is_autocast_enabled("cpu")
        and _knows_modules(model)
        and _knows_config(model)
    )


def window_of(attention: Any) -> int | None:
    """How many tokens each one attends to, if not to all before it."""
    return getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))


def _are_known(settings: Mapping[str, Any], free: set[str], fixed: Mapping[str, Any]) -> bool:
    """Whether all settings are known.

    Names with a leading underscore are transformers' bookkeeping, and are ignored.
    """
    return all(
        name in free or name.startswith("_") or (name in fixed and value == fixed[name])
        for name, value in settings.items()
    )


def _knows_config(model: Any) -> bool:
    config, body, family = model.config, model.model, _FAMILIES[model.config.model_type]
    rope_types = body.rotary_emb.rope_type
    return (
        _are_known(config.to_dict(), _CONFIG, _FIXED_CONFIG)
        and internals.attention_implementation(config) in ("eager", "sdpa", "blocktensor")
        and config.num_hidden_layers == len(body.layers) > 0
        and _has_usual_windows(model, family)
        and set(rope_types.values() if isinstance(rope_types, dict) else [rope_types]) <= _ROPE_TYPES
        and all(layer.self_attn.is_causal and layer.self_attn.head_dim <= _MAX_HEAD_SIZE for layer in body.layers)
        # Only Phi-3's attention takes angles for a part of each head.
        and all(
            family == "Phi3" or layer.self_attn.head_dim == 2 * len(frequencies)
            for layer in body.layers
            for frequencies in body.rotary_emb.buffers()
        )
    )


def _has_usual_windows(model: Any, family: str) -> bool:
    """Whether the masks, transformers' cache and `window_of` all agree on each layer's window."""
    config, windows = model.config, [window_of(layer.self_attn) for layer in model.model.layers]
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    by_kind = {"full_attention": None, "sliding_attention": window}
    return (family != "Llama" or window is None) and windows == (
        [by_kind.get(kind, 0) for kind in kinds] if kinds else [window] * len(windows)
    )


def _knows_modules(model: Any) -> bool:
    folder = model.config.model_type.removesuffix("_text")
    prefix = re.escape(f"transformers.models.{folder}.modeling_{folder}.{_FAMILIES[model.config.model_type]}")
    for name, module in model.named_modules(remove_duplicate=False):
        expected = next((kind for place, kind in _MODULES.items() if re.fullmatch(place, name)), None)
        actual = f"{type(module).__module__}.{type(module).__qualname__}"
        if expected is None or not re.fullmatch(expected.format(prefix), actual) or not _is_as_built(module):
            return False
    return True


def _is_as_built(module: nn.Module) -> bool:
    """Whether it is in eval mode, and has no hook and no `forward` of its own apart from ours."""
    forward, rounder = vars(module).get("forward"), rounder_of(module)
    return (
        not module.training
        and (forward is None or is_joined_forward(forward))
        and all(
            rounder is not None and getattr(hook, "__self__", hook) is rounder for hook in _torch.forward_hooks(module)
        )
    )
