"""Describes the buffers of one layer of a KV cache to the C++ extension."""

from collections.abc import Sequence

from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .._formats import first_guess
from .._native import CacheLayer
from .._packed import Packed
from .cpu import _rule, _states
from .reference.trials import moves

__all__ = ["CacheLayer", "bind"]


def bind(
    layer: CacheLayer,
    keys: Tensor | Packed,
    values: Tensor | Packed,
    rules: Sequence[str],
    rotation: tuple[Tensor, Tensor, Tensor, float, bool] | None,
    origin: int,
) -> None:
    """`rules` has the scale rules of keys and values, and `rotation` the fields of `KeyRotation` in csrc/cache.h."""
    extras = None if rotation is None else (*map(to_dlpack, rotation[:3]), *rotation[3:])
    layer.bind(*_states(keys), *_states(values), extras, origin, (keys, values, rotation))
    for is_keys, states, rule in zip((True, False), (keys, values), rules, strict=True):
        if isinstance(states, Packed):
            fmt = states.layout.format
            trials = moves(fmt, fmt.scale_dtype, rule)
            first_rule = first_guess(fmt, fmt.scale_dtype) if trials else rule
            layer.set_rule(is_keys, *_rule(first_rule, fmt.element, fmt.scale_dtype), trials)
