"""Running any model through its own forward pass, on any device."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from ..hf.cache import KVCache
from ..hf.defaults import standard_defaults
from .runner import Runner

_CACHE_NAMES = ("cache", "state")  # RWKV has the second
# Given several tokens at once, some recurrent layers of transformers start from a blank state. These are tested not to.
_CARRY_THEIR_STATE = ("qwen3_next", "qwen3_5_text", "lfm2")


def _nbytes(value: object) -> int:
    """Of the tensors in one of transformers' caches, which may hold recurrent states beside keys and values."""
    if isinstance(value, Tensor):
        return value.nbytes if value.ndim > 1 else 0
    if isinstance(value, Cache):
        parts = [each for each in vars(value).values() if isinstance(each, Cache)]
        return _nbytes(parts or [vars(layer) for layer in value.layers])
    if isinstance(value, dict):
        return _nbytes(list(value.values()))
    return sum(map(_nbytes, value)) if isinstance(value, (list, tuple)) else 0


class Fallback(Runner):
    def __init__(self, model: Any, cache: str | None) -> None:
        super().__init__(model)
        config = model.config.get_text_config()
        self._model, self._cache_format = model, cache
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        # A model whose tokens attend to later ones needs its whole prompt at once.
        is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        self.is_causal = getattr(config, "is_causal", True) and not is_bidirectional
        self._loses_state = config.model_type not in _CARRY_THEIR_STATE and any(DynamicCache(config=config).is_linear)
        self.encoded: dict[str, Any] = {}  # what the encoder gave, if the model has one
        self._cache: dict[str, Any] = {}
        self._clear()

    @property
    def nbytes(self) -> int:
        cache = self._cache.get("cache")
        return cache.nbytes if isinstance(cache, KVCache) else _nbytes(self._cache)

    def _clear(self) -> None:
        self._cache = {"cache": KVCache(self._model.config, self._cache_format)} if self._cache_format else {}

    def _crop(self, count: int) -> bool:
        cache = self._cache.get("cache")
        if not (self.is_causal and isinstance(cache, Cache) and cache.is_croppable):
            return False
        try:
            cache.crop(-count)
        except (RuntimeError, ValueError):  # the tokens before these have left a sliding window
            return False
        return True

    def _chunk_end(self, total: int) -> int:
        if not self.is_causal or (self.length and not self._cache):  # without a cache, each call runs all tokens
            return total
        if self._loses_state:
            return self.length + 1 if self.length else total
        # transformers chooses LongRoPE's angles by the last position of each call.
        return max(super()._chunk_end(total), (self.short_length or 0) + 1 if self.is_long else 0)

    @standard_defaults()
    def _forward(self, tokens: Sequence[int], end: int, wanted: int) -> Tensor | None:
        model = self._model
        inputs = model.prepare_inputs_for_generation(
            torch.tensor([tokens[:end]], dtype=torch.int64, device=model.device),
            next_sequence_length=end - self.length if self._cache else None,
            is_first_iteration=not self.length,
            use_cache=True,
            **({"logits_to_keep": max(wanted, 1)} if self._keeps_logits else {}),
            **self._cache,
            **self.encoded,
        )
        output = model(**inputs, return_dict=True)
        self._cache = {name: output[name] for name in _CACHE_NAMES if name in output}
        return output.logits[0, -wanted:].float() if wanted else None
