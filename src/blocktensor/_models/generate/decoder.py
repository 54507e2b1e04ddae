"""A forward pass for one sequence of a Llama-like model, with far fewer torch calls than transformers makes.

Each matmul streams its weights through the CPU's caches and evicts all else, so the small torch calls between two
matmuls cost several times what they usually do. `scope.suits` says for which models the result is that of transformers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .joining import product_of


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    return partial(
        torch.rms_norm, normalized_shape=module.weight.shape, weight=module.weight, eps=module.variance_epsilon
    )


def _mlp(module: Any) -> Callable[[Tensor], Tensor]:
    if not hasattr(module, "gate_proj"):  # a mixture of experts
        return lambda x: module(x[None])[0]
    widen, narrow = product_of(module.gate_proj, module.up_proj), product_of(module.down_proj)
    activate = module.act_fn.forward

    def forward(x: Tensor) -> Tensor:
        gate, up = widen(x).chunk(2, -1)
        return narrow(activate(gate).mul_(up))

    return forward


class _Layer:
    """Attention runs in float32, since torch's 16-bit kernel is slow on most processors."""

    def __init__(self, layer: Any, config: Any, length: int) -> None:
        attention = layer.self_attn
        self.heads, groups, self.scale = config.num_attention_heads, config.num_key_value_heads, attention.scaling
        self.project = product_of(attention.q_proj, attention.k_proj, attention.v_proj)
        self.mix, self.mlp = product_of(attention.o_proj), _mlp(layer.mlp)
        self.first_norm, self.second_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self.head_norms = []
        if hasattr(attention, "q_norm"):
            self.head_norms = [(_norm(attention.q_norm), 0, self.heads), (_norm(attention.k_norm), self.heads, groups)]
        # The KV cache: [keys or values, batch, KV heads, positions, head size].
        self.cache = torch.empty(2, 1, groups, length, attention.head_dim, dtype=torch.float32, device="cpu")
        self.by_position = self.cache.flatten(0, 2).transpose(0, 1)

    def __call__(self, x: Tensor, start: int, cos: Tensor, sin: Tensor, only_last: bool) -> Tensor:
        count, (_, _, groups, _, size) = x.shape[0], self.cache.shape
        heads = self.project(self.first_norm(x)).view(count, -1, size)
        for norm, first, number in self.head_norms:
            heads[:, first : first + number] = norm(heads[:, first : first + number])
        heads = heads.float()
        turned = heads.narrow(1, 0, self.heads + groups)
        torch.addcmul(turned * cos, turned.roll(size // 2, -1), sin, out=turned)
        self.by_position[start : start + count] = heads.narrow(1, self.heads, 2 * groups)
        keys, values = self.cache.narrow(3, 0, start + count).unbind()
        if count == 1 or only_last:
            # With grouped-query attention, the query heads of a KV head are passed as its rows of queries. Otherwise
            # torch would read the keys once per query head.
            x, queries = x[-1:], heads[-1, : self.heads].view(1, groups, -1, size)
            mixed = F.scaled_dot_product_attention(queries, keys, values, scale=self.scale)
        else:
            queries = heads[None, :, : self.heads].transpose(1, 2)
            # torch's is_causal puts the first query at the first key, which is right only while the cache was empty.
            mask = torch.ones(count, start + count, dtype=torch.bool, device="cpu").tril_(start) if start else None
            mixed = F.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=mask is None, scale=self.scale, enable_gqa=True
            )
            mixed = mixed.transpose(1, 2)
        x = self.mix(mixed.reshape(x.shape[0], -1).to(x.dtype)).add_(x)
        return self.mlp(self.second_norm(x)).add_(x)


class Decoder:
    """Takes a sequence in chunks of any size, and gives the logits of the token that follows each chunk."""

    def __init__(self, model: Any, length: int) -> None:
        body = model.model
        self.embed, self.rotary = body.embed_tokens, body.rotary_emb
        self.layers = [_Layer(layer, model.config, length) for layer in body.layers]
        self.norm, self.head = _norm(body.norm), product_of(model.lm_head)
        self.position = 0

    def __call__(self, ids: Tensor) -> Tensor:
        """From ids of shape [n] to float32 logits of shape [1, vocabulary]."""
        start, self.position = self.position, self.position + len(ids)
        positions = torch.arange(start, self.position, dtype=torch.int64, device="cpu")
        like = torch.empty(0, dtype=torch.float32, device="cpu")  # gives the angles their dtype and device
        cos, sin = (each[0, :, None] for each in self.rotary(like, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, start, cos, sin, only_last=layer is self.layers[-1])
        return self.head(self.norm(x[-1:])).float()
