"""One layer of a KV cache: which tokens it holds, and making room for more."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ... import _kernels
from ..._formats import INTEGER_SCALES, Format, dtype_name, get_format
from ..._kernels import Scoring
from ..._tensor import BlockTensor
from .buffers import Buffers, CacheFormat, empty_states, has_few_bits, per_token, scale_rule, stored, token_bytes
from .rotation import LEADING, Rope, Rotation, dense_count, gain_for

if TYPE_CHECKING:
    from ..._native import CacheLayer

_DENSE = {dtype_name(dtype): dtype for dtype in (torch.float32, torch.float16, torch.bfloat16)}
_LEAST_CAPACITY = 256
_SPARE_TOKENS = 64  # that a sliding layer keeps beyond its window, so that so many can always be cropped


def cache_format(op: str, name: str | Format | torch.dtype) -> CacheFormat:
    """A format for keys or values, or the dtype that a name stands for."""
    if isinstance(name, torch.dtype):
        if name not in _DENSE.values():
            raise ValueError(f"{op}: a cache cannot hold {name}; use a format such as q8_0, or {', '.join(_DENSE)}")
        return name
    if isinstance(name, str) and name in _DENSE:
        return _DENSE[name]
    fmt = get_format(op, name)
    if fmt.scale_dtype in INTEGER_SCALES or fmt.outer_block_size is not None:
        raise ValueError(
            f"{op}: a cache cannot hold {fmt.name}, whose outer blocks are made for long rows; "
            "use a format with one level of blocks, such as q8_0, q5_0 or q4_0"
        )
    return fmt


def parse_formats(op: str, names: str | Format | torch.dtype) -> tuple[CacheFormat, CacheFormat]:
    """The formats of keys and values, from one for both or from a pair such as "q8_0,q4_0"."""
    if not isinstance(names, str) or "," not in names:
        return (cache_format(op, names),) * 2
    if names.count(",") > 1:
        raise ValueError(f"{op}: {names!r} names too many cache formats; give one, or one for keys and one for values")
    keys, values = (cache_format(op, name.strip()) for name in names.split(","))
    return keys, values


class Description(NamedTuple):
    """What stays the same from one append to the next."""

    batch: int
    groups: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device


class Store:
    """The keys and values of one layer. Tokens are written in place, and move only when the room grows by half.

    Args:
        window: If given, tokens that no later one can see within this window are dropped when the room runs out.
        softcap: Whether scores are capped. Keys are not centred then, since that shifts the scores.
        rope: The rotary embedding of the keys, which tells the channels that are worth centring.
    """

    description: Description  # once there are buffers

    def __init__(
        self,
        key_format: CacheFormat,
        value_format: CacheFormat,
        window: int | None = None,
        softcap: bool = False,
        rope: Rope | None = None,
    ) -> None:
        self.key_format, self.value_format = key_format, value_format
        self.window, self.softcap, self.rope = window, softcap, rope
        self.buffers: Buffers | None = None
        self.length = 0  # of the sequence, dropped tokens included
        self.checkpoint: int | None = None  # a length to which cropping must stay possible
        self._limit = 0  # the length at which the room runs out
        self._native: CacheLayer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_native": None}

    @property
    def _held(self) -> Buffers:
        assert self.buffers is not None, "allocate or append first"
        return self.buffers

    @property
    def native(self) -> "CacheLayer":
        """The extension's view of the buffers. It stays the same object when they are replaced."""
        if self._native is None:
            from ..._kernels.cpu_cache import CacheLayer

            self._native = CacheLayer()
            self._bind()
        return self._native

    def _bind(self) -> None:
        if self._native is None or self.buffers is None or not self.buffers.values.is_cpu:
            return
        from ..._kernels.cpu_cache import bind

        held = self.buffers
        rules = [scale_rule(fmt) if isinstance(fmt, Format) else "" for fmt in (self.key_format, self.value_format)]
        bind(self._native, stored(held.keys), stored(held.values), rules, held.rotation, held.origin)

    def allocate(
        self, batch: int, groups: int, key_size: int, value_size: int, dtype: torch.dtype, device: torch.device | str
    ) -> None:
        """Start empty, with room for a few tokens."""
        device, rotation = torch.device(device), None
        with torch.inference_mode(False):
            if isinstance(self.key_format, Format) and has_few_bits(self.key_format):
                steady = [True] * key_size if self.rope is None else self.rope.steady_channels(key_size)
                rotation = Rotation(
                    torch.zeros(batch, groups, LEADING, key_size, dtype=torch.float16, device=device),
                    torch.zeros(batch, groups, 1, key_size, dtype=torch.float32, device=device),
                    torch.tensor(steady, dtype=torch.float32, device=device) * (not self.softcap),
                    gain_for(self.key_format),
                    has_few_bits(self.value_format),
                )
            self.length = 0
            self._install(Description(batch, groups, key_size, value_size, dtype, device), 0, _LEAST_CAPACITY, rotation)

    def _install(self, description: Description, origin: int, capacity: int, rotation: Rotation | None) -> None:
        batch, groups, key_size, value_size, dtype, device = self.description = description
        keys = empty_states(self.key_format, (batch, groups, capacity, key_size), dtype, device)
        values = empty_states(self.value_format, (batch, groups, capacity, value_size), dtype, device)
        self.buffers, self._limit = Buffers(keys, values, rotation, origin, dtype), origin + capacity
        self._bind()

    def _move(self, origin: int, capacity: int, rows: Tensor | None = None) -> None:
        """Copy the tokens from `origin` on, of some sequences or of all, to new buffers. Old views stay valid."""
        old, count = self._held, self.length - origin
        description, rotation = self.description, old.rotation
        with torch.inference_mode(False):
            if rows is not None:
                description = description._replace(batch=len(rows))
                if rotation is not None:
                    first_keys, centres = (each.index_select(0, rows) for each in rotation[:2])
                    rotation = rotation._replace(first_keys=first_keys, centres=centres)
            self._install(description, origin, capacity, rotation)
        for source, target in ((old.keys, self._held.keys), (old.values, self._held.values)):
            for before, after in zip(per_token(source), per_token(target), strict=True):
                tokens = before.narrow(2, origin - old.origin, count)
                after[:, :, :count] = tokens if rows is None else tokens.index_select(0, rows)

    def first_visible(self, position: int) -> int:
        """The earliest token that one at `position` can see."""
        return 0 if self.window is None else max(position - self.window + 1, 0)

    def extend(self, count: int) -> None:
        """Make room for more tokens, and count them. The caller then writes them."""
        if self.length + count > self._limit:
            keep = self.length - _SPARE_TOKENS
            keep = keep if self.checkpoint is None else min(keep, self.checkpoint)
            origin = max(self.first_visible(keep), self._held.origin)
            self._move(origin, max((self.length + count - origin) * 3 // 2, _LEAST_CAPACITY))
        self.length += count

    def _cpu_backend(self, tensor: Tensor) -> Any:
        """The cpu backend, if it is the one to run."""
        if not tensor.is_cpu or tensor.dtype == torch.float64:
            return None
        backend = _kernels.cpu_backend()
        return backend if backend.instruction_set else None

    def append(self, keys: Tensor, values: Tensor) -> None:
        """Add tokens, given as [batch, KV heads, tokens, size]. No gradient flows through the cache."""
        if keys.ndim != 4 or values.ndim != 4 or keys.shape[:3] != values.shape[:3]:
            raise ValueError(
                f"KVCache: got keys of shape {list(keys.shape)} and values of shape {list(values.shape)}; "
                "pass both as [batch, heads, tokens, size]"
            )
        keys, values = (
            each.detach().dequantize() if isinstance(each, BlockTensor) else each.detach() for each in (keys, values)
        )
        batch, groups, count, size = keys.shape
        given = Description(batch, groups, size, values.shape[3], values.dtype, keys.device)
        if self.buffers is None or (given != self.description and not self.length):
            self.allocate(*given)
        elif given != (held := self.description)._replace(dtype=given.dtype):
            raise ValueError(
                f"KVCache: it holds {held.batch} sequences of {held.groups} heads of sizes {held[2:4]} on "
                f"{held.device}, but got {batch} of {groups} of sizes {given[2:4]} on {keys.device}; "
                "reset() it, or make a new one"
            )
        if not count:
            return
        position = self.length
        self.extend(count)
        try:
            if backend := self._cpu_backend(keys):
                backend.append(self.native, position, keys, values)
            else:
                self._held.append(keys, values, position)
        except BaseException:
            self.length = position
            raise

    def attend(self, query: Tensor, scoring: Scoring, first: int = 0) -> Tensor:
        """Attention over the tokens from position `first` on, from which `scoring` counts the keys."""
        held, count = self._held, self.length - first
        if scoring.softcap and held.rotation is not None and not self.softcap:
            raise ValueError("KVCache: scores are capped, but its config had no attn_logit_softcapping; set that first")
        backend = self._cpu_backend(query)
        if backend and (scoring.mask is None or scoring.mask.dtype != torch.float64):
            return backend.attend_cached(self.native, first, count, query, self.description.value_size, scoring)
        return held.attend(query, first, count, scoring)

    @property
    def nbytes(self) -> int:
        """The bytes of the tokens that can still be seen, without the spare room."""
        if self.buffers is None:
            return 0
        held, first = self.buffers, self.first_visible(self.length - 1)
        count = self.length - first
        if held.rotation is None:
            return count * (token_bytes(held.keys) + token_bytes(held.values))
        dense = dense_count(first, count)
        keys = dense * token_bytes(held.rotation.first_keys) + (count - dense) * token_bytes(held.keys)
        return keys + count * token_bytes(held.values)

    def can_crop(self, count: int) -> bool:
        """Whether the last tokens can be removed, which in a sliding layer needs those before them."""
        origin = 0 if self.buffers is None else self.buffers.origin
        return 0 <= count <= self.length and self.first_visible(self.length - count) >= origin

    def check_crop(self, count: int) -> None:
        if not self.can_crop(count):
            raise ValueError(
                f"KVCache: cannot crop {count} of {self.length} tokens"
                + ("" if count > self.length else ", since a sliding layer has dropped the ones before them")
                + "; crop fewer, or reset() it"
            )

    def crop(self, count: int) -> None:
        self.check_crop(count)
        self.length -= count

    def reset(self) -> None:
        """Forget all tokens, and give back the room that has grown."""
        if self.buffers is not None:
            self.allocate(*self.description)

    def select(self, rows: Tensor) -> None:
        """Keep these sequences of the batch, in this order. A sequence may be named several times."""
        if self.length:
            held = self._held
            self._move(held.origin, self._limit - held.origin, rows.to(held.keys.device))
