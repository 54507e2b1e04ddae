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

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The expected class of each submodule. {0} is the prefix of the model family's own classes.
_LAYER = r"model\.layers\.\d+"
_MODULES = {
    "": r"{0}ForCausalLM",
    "model": r"{0}Model",
    r"model\.embed_tokens": r"torch\.nn\.modules\.sparse\.Embedding",
    r"model\.rotary_emb": r"{0}RotaryEmbedding",
    r"model\.layers": r"torch\.nn\.modules\.container\.ModuleList",
    _LAYER: r"{0}DecoderLayer",
    rf"{_LAYER}\.self_attn": r"{0}Attention",
    rf"{_LAYER}\.mlp": r"{0}(MLP|SparseMoeBlock)",
    rf"{_LAYER}\.mlp\.act_fn": r"(transformers\.activations|torch\.nn\.modules\.activation)\.\w+",
    rf"{_LAYER}\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj|lm_head": r"torch\.nn\.modules\.linear\.Linear",
    rf"{_LAYER}\.((input|post_attention)_layernorm|self_attn\.[qk]_norm)|model\.norm": r"{0}RMSNorm",
}
# The decoder calls a mixture of experts as transformers does, so anything may be inside it.
_INSIDE_A_MIXTURE = rf"{_LAYER}\.mlp\.(gate|experts)(\..*)?"

# Settings of the config that may have any value.
_CONFIG = {
    # These determine the modules, and the decoder reads them from there.
    *("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias", "tie_word_embeddings", "max_position_embeddings"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
    *("decoder_sparse_step", "mlp_only_layers", "dtype", "quantization_config"),
    # `_knows_config` looks at these, or at what transformers derives from them.
    *("num_hidden_layers", "rope_parameters", "layer_types", "sliding_window", "use_sliding_window"),
    *("max_window_layers", "model_type"),
    # These do not change the logits of a model in eval mode.
    *("architectures", "transformers_version", "id2label", "label2id", "problem_type", "chunk_size_feed_forward"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "use_cache", "return_dict", "pretraining_tp"),
    *("initializer_range", "attention_dropout", "router_aux_loss_coef"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    # Popular checkpoints carry these for other tools, and transformers does not read them.
    *("is_llama_config", "rope_interleaved", "transformers.js_config", "use_mrope", "unsloth_fixed", "unsloth_version"),
}
_FIXED_CONFIG = {"is_causal": True, "is_encoder_decoder": False}
# RoPE types whose frequencies do not depend on the length of the sequence.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

# Settings of generation that may have any value.
_GENERATION = {
    # transformers makes logits processors and stopping criteria of these, and our loop calls them.
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("repetition_penalty", "no_repeat_ngram_size", "exponential_decay_length_penalty", "sequence_bias"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "renormalize_logits", "remove_invalid_values"),
    # These do not change what greedy decoding chooses.
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "length_penalty", "early_stopping", "use_cache", "transformers_version"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
}
_FIXED_GENERATION = {"num_return_sequences": 1}


def suits(model: Any, length: int, **options: Any) -> bool:
    """Whether `Decoder` gives what `model.generate(**options)` does, for a sequence of up to `length` tokens."""
    kinds = {(parameter.device.type, parameter.dtype) for parameter in model.parameters()}
    return (
        model.config.model_type in _FAMILIES
        and any(kinds == {("cpu", dtype)} for dtype in _DTYPES)
        and not torch.is_autocast_enabled("cpu")
        and _knows_modules(model)
        and _knows_config(model, length)
        and _are_known(model.generation_config.to_diff_dict() | options, _GENERATION, _FIXED_GENERATION)
    )


def _are_known(settings: Mapping[str, Any], free: set[str], fixed: Mapping[str, Any]) -> bool:
    """Whether all settings are known.

    Names with a leading underscore are transformers' bookkeeping, and are ignored.
    """
    return all(
        name in free or name.startswith("_") or (name in fixed and value == fixed[name])
        for name, value in settings.items()
    )


def _knows_config(model: Any, length: int) -> bool:
    config, body = model.config, model.model
    window = getattr(config, "sliding_window", None)
    return (
        _are_known(config.to_dict(), _CONFIG, _FIXED_CONFIG)
        and internals.attention_implementation(config) in ("eager", "sdpa")
        and config.num_hidden_layers == len(body.layers) > 0
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and (window is None or length <= window)
        and body.rotary_emb.rope_type in _ROPE_TYPES
        and all(layer.self_attn.is_causal for layer in body.layers)
        and all(layer.self_attn.head_dim == 2 * len(body.rotary_emb.inv_freq) for layer in body.layers)
    )


def _knows_modules(model: Any) -> bool:
    family = model.config.model_type
    prefix = re.escape(f"transformers.models.{family}.modeling_{family}.{_FAMILIES[family]}")
    for name, module in model.named_modules(remove_duplicate=False):
        if re.fullmatch(_INSIDE_A_MIXTURE, name):
            continue
        expected = next((kind for place, kind in _MODULES.items() if re.fullmatch(place, name)), None)
        actual = f"{type(module).__module__}.{type(module).__qualname__}"
        if expected is None or not re.fullmatch(expected.format(prefix), actual) or not _is_as_built(module):
            return False
    return True


def _is_as_built(module: nn.Module) -> bool:
    """Whether it is in eval mode, and has no hook and no `forward` of its own apart from ours."""
    forward = vars(module).get("forward")
    return (
        not module.training
        and (forward is None or is_joined_forward(forward))
        and all(hook is rounder_of(module) for hook in _torch.forward_hooks(module))
    )
