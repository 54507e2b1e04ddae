"""The quantized KV cache as a transformers cache, and the fused kernel as one of its attention functions."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ... import _kernels
from ..._formats import Format
from ..._kernels import Scoring
from ..._tensor import BlockTensor
from ..cache.deferred import current_span, resolve, states_of
from ..cache.rotation import Rope
from ..cache.store import Store, cache_format, parse_formats

ATTENTION = "blocktensor"
_EXTRA_SCORING = ("softcap", "s_aux", "position_bias")


class KVCacheLayer(CacheLayerMixin):
    """transformers' interface to a `Store`."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, store: Store) -> None:  # the base class would assign to the properties
        self.store, self.is_sliding = store, store.window is not None
        if store.window is not None:
            self.sliding_window = store.window

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self.store.length > 0

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return states_of(self.store, self.store.first_visible(self.store.length))[0] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        store = self.store
        return resolve(states_of(store, store.first_visible(store.length))[1]) if self.is_initialized else None

    @property
    def record_past(self) -> bool:
        return self.store.checkpoint is not None

    @record_past.setter
    def record_past(self, is_on: bool) -> None:
        self.store.checkpoint = self.store.length if is_on else None

    def activate_past_recording(self, **kwargs: object) -> None:
        self.record_past = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.store.append(key_states[:, :, :0], value_states[:, :, :0])

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        first = self.store.first_visible(self.store.length)
        self.store.append(key_states, value_states)
        return states_of(self.store, first)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self.store.first_visible(self.store.length)
        return self.store.length + query_length - first, first

    def get_seq_length(self) -> int:
        return self.store.length

    def get_max_length(self) -> int:
        return self.store.window or -1

    def reset(self) -> None:
        self.store.reset()
        self.record_past = self.record_past

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"KVCache.crop: got {tokens_to_remove}; pass minus the number of tokens to remove")
        self.store.crop(min(-int(tokens_to_remove), self.store.length))
        self.record_past = self.record_past

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.store.select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            batch, *_, device = self.store.description
            self.store.select(torch.arange(batch, dtype=torch.int64, device=device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            batch, *_, device = self.store.description
            self.store.select(torch.arange(batch, dtype=torch.int64, device=device).repeat_interleave(repeats))


def _rope(config: PreTrainedConfig, layer: int) -> Rope | None:
    parameters = getattr(config, "rope_parameters", None) or {}
    if kinds := getattr(config, "layer_types", None):
        parameters = parameters.get(kinds[layer], parameters) or {}
    base = parameters.get("rope_theta")
    return Rope(base, parameters.get("partial_rotary_factor") or 1.0) if base else None


class KVCache(Cache):
    """A transformers cache that stores keys and values quantized. Pass it to `model.generate` or to a forward pass.

    Tokens are quantized once, as they arrive. Keys of fewer than 8 bits are centred and rotated first. The cache is for
    inference: no gradient flows through it.

    Args:
        config: The model's config. It is not changed.
        format: The format of the keys, and by default of the values: a name from `formats()`, a `Format`, or "float32",
            "float16" or "bfloat16". A pair such as "q8_0,q4_0" names both.
        value_format: The format of the values, if it is another.
    """

    def __init__(
        self, config: PreTrainedConfig, format: str | Format = "q8_0", value_format: str | Format | None = None
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"KVCache: config is a {type(config).__name__}; pass model.config")
        if config.is_encoder_decoder:
            raise ValueError(f"KVCache: {config.model_type} has an encoder and a decoder; use transformers' own cache")
        if value_format is None:
            formats = parse_formats("KVCache", format)
        else:
            formats = cache_format("KVCache", format), cache_format("KVCache", value_format)
        text = config.get_text_config(decoder=True)
        softcap = bool(getattr(text, "attn_logit_softcapping", None))
        # Layers with other kinds of state, such as recurrent ones, stay as transformers has them.
        layers: list[Any] = list(DynamicCache(config=config).layers)
        for index, layer in enumerate(layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                window = layer.sliding_window if layer.is_sliding else None
                layers[index] = KVCacheLayer(Store(*formats, window, softcap, _rope(text, index)))
        super().__init__(layers=layers)
        if not self._stores():
            raise ValueError(
                f"KVCache: {config.model_type} has no plain attention layers to quantize; use transformers' own cache"
            )

    def _stores(self) -> list[Store]:
        return [layer.store for layer in self.layers if isinstance(layer, KVCacheLayer)]

    @property
    def nbytes(self) -> int:
        """The bytes that the cached keys and values take, without the room for later tokens."""
        return sum(store.nbytes for store in self._stores())

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last tokens. As in transformers, their number is given as a negative one."""
        for store in self._stores():  # so that a refusal changes no layer
            store.check_crop(min(max(-int(tokens_to_remove), 0), store.length))
        super().crop(tokens_to_remove)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *more: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """The fused kernel. Calling it breaks a compiled graph, so a compiled step over a static cache is plain torch.

    The compiler turns that into float32 loops, where torch's own kernel is slow without bfloat16 instructions.
    """
    is_step = torch.compiler.is_compiling() and query.is_cpu and query.shape[2] == 1 and type(value) is Tensor
    is_plain = not (more or options.get("dropout")) and all(options.get(name) is None for name in _EXTRA_SCORING)
    has_mask = attention_mask is not None and attention_mask.dtype == torch.bool
    if not (is_step and type(key) is Tensor and is_plain and has_mask) or torch.is_grad_enabled():
        return _fused_attention(module, query, key, value, attention_mask, *more, **options)
    assert attention_mask is not None
    (batch, heads, _, size), (_, groups, total, _) = query.shape, key.shape
    scale = size**-0.5 if options.get("scaling") is None else options["scaling"]
    scores = (query.float().reshape(batch, groups, -1, 1, size) * key.float()[:, :, None]).sum(-1) * scale
    shares = scores.view(batch, heads, 1, total).where(attention_mask[..., :total], -torch.inf).softmax(-1)
    mixed = (shares.view(batch, groups, -1, total, 1) * value.float()[:, :, None]).sum(-2)
    return mixed.view(batch, 1, heads, -1).to(query.dtype), None


@torch.compiler.disable
def _fused_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    """The fused kernel with soft-capping and sinks, which `F.scaled_dot_product_attention` cannot express."""
    if dropout or (torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))):
        raise ValueError(
            f"attention: {ATTENTION!r} has no dropout and no gradient; "
            "run the model in eval() mode under torch.no_grad(), or use 'eager'"
        )
    shape = (*query.shape[:3], key.shape[2])
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    mask = None if attention_mask is None else attention_mask[..., : shape[3]]
    # As for "sdpa", transformers leaves out the mask only where it is torch's causal one, or hides nothing.
    diagonal = 0 if is_causal and mask is None and shape[2] > 1 else None
    if position_bias is not None:
        bias = position_bias.detach()
        mask = bias if mask is None else bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    scoring = Scoring(
        query.shape[3] ** -0.5 if scaling is None else float(scaling),
        softcap or None,
        None if mask is None else mask.expand(shape),
        diagonal,
        sinks=None if s_aux is None else s_aux.detach().float().flatten().contiguous(),
    )
    if span := current_span(query, key, value):
        return span.store.attend(query, scoring, span.first).transpose(1, 2).contiguous(), None
    keys, values = (each._packed if isinstance(each, BlockTensor) else each.detach() for each in resolve((key, value)))
    out = query.new_empty(shape[0], shape[2], shape[1], value.shape[3])
    _kernels.attention(query.detach(), keys, values, out.transpose(1, 2), scoring)
    return out, None


def register(modeling_utils: ModuleType) -> None:
    from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

    modeling_utils.AttentionInterface.register(ATTENTION, attention)
    AttentionMaskInterface.register(ATTENTION, sdpa_mask)  # without a mask function, padding would be ignored
