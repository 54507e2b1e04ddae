"""Attention for one new token, with the query heads that share keys treated as a batch."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from . import _transformers

_NAME = "blocktensor_grouped"
_PLAIN_ATTENTION = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """torch's kernel reads the keys and values once for each query head, and so four times for Llama."""
    batch, heads, length, size = query.shape
    if length > 1 or mask is not None or not query.is_cpu:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    grouped = query.reshape(batch, key.shape[1], -1, size)
    result = F.scaled_dot_product_attention(grouped, key, value, scale=options.get("scaling"))
    return result.reshape(batch, 1, heads, -1), None


def group_queries(model: Any) -> None:
    if model.config.model_type in _PLAIN_ATTENTION and _transformers.attention_of(model) == "sdpa":
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_NAME)
