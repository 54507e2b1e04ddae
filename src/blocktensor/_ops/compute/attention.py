"""`F.scaled_dot_product_attention` with quantized keys or values, on the kernel that decodes them as it goes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _kernels
from ..._kernels import Scoring
from ..._packed import Packed
from ..._tensor import BlockTensor
from ..._tensor.core import stride_order
from ..._torch import OpOverload, may_skip_dispatch
from ..declare import Result
from ..fallback import densify
from ..registry import aten
from ..table import Table

TABLE = Table()
_OURS = (Tensor, torch.nn.Parameter, BlockTensor)


def _suits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, may_group: bool) -> bool:
    is_quantized = isinstance(key, BlockTensor) or isinstance(value, BlockTensor)
    return is_quantized and fits_kernel(query, key, value, mask, may_group)


def fits_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, may_group: bool) -> bool:
    """Whether the kernel takes these 4-D operands. The rest is left to torch, which also has the error messages."""
    if not query.ndim == key.ndim == value.ndim == 4 or 0 in (*query.shape, *key.shape, *value.shape):
        return False
    batch, heads, length, size = query.shape
    groups, total = key.shape[1:3]
    return (
        query.dtype == key.dtype == value.dtype
        and all(
            each is None or (each.device, each.layout) == (query.device, torch.strided) for each in (key, value, mask)
        )
        and key.shape == (batch, groups, total, size)
        and value.shape[:3] == key.shape[:3]
        and (groups in (1, heads) or (may_group and heads % groups == 0))
        and (mask is None or _is_mask(mask, query.dtype, (batch, heads, length, total)))
    )


def _is_mask(mask: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return (
        mask.dtype in (torch.bool, torch.float32, dtype)
        and 2 <= mask.ndim <= 4
        and all(n in (1, m) for n, m in zip(mask.shape[::-1], shape[::-1], strict=False))
    )


def _meta(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, with_log_sum: bool
) -> Result:
    """An op has one result, so the log-sum-exp of each query, if it is wanted, follows that query's output."""
    if with_log_sum:
        return Result((*query.shape[:3], value.shape[3] + 1), torch.promote_types(query.dtype, torch.float32))
    return Result((*query.shape[:3], value.shape[3]), query.dtype)


def _states(tensor: Tensor) -> Tensor | Packed:
    return tensor._packed if isinstance(tensor, BlockTensor) else tensor


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
    with_log_sum: bool,
    out: Tensor,
) -> None:
    if mask is not None:
        mask = densify(mask).expand(*query.shape[:3], key.shape[2])
    scoring = Scoring(scale, mask=mask, diagonal=0 if is_causal else None)
    log_sum = out.new_empty(out.shape[:3], dtype=torch.float32) if with_log_sum else None
    _kernels.attention(densify(query), _states(key), _states(value), out[..., : value.shape[3]], scoring, log_sum)
    if log_sum is not None:
        out[..., -1] = log_sum.nan_to_num(math.nan, math.inf, 0)  # torch's backward expects 0 where no key is seen


_ATTENTION = TABLE.op("attention", _meta, _kernel)


def _scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The whole call, in inference on any device."""
    operands = [query, key, value, *([] if attn_mask is None else [attn_mask])]
    if (
        dropout_p
        or (is_causal and attn_mask is not None)
        or not all(type(each) in _OURS and not each.is_nested for each in operands)
        or not all(map(may_skip_dispatch, operands))
        or not 2 <= query.ndim == key.ndim == value.ndim <= 4
        or (attn_mask is not None and attn_mask.ndim > query.ndim)
    ):
        return NotImplemented
    added = (None,) * (4 - query.ndim)
    if added:
        query, key, value = query[added], key[added], value[added]
    if not _suits(query, key, value, attn_mask, enable_gqa):
        return NotImplemented
    out = _ATTENTION(query, key, value, attn_mask, bool(is_causal), _scale(query, scale), False)
    return out[(0,) * len(added)] if added else out


TABLE.shortcut(F.scaled_dot_product_attention, _attention)


@TABLE.handles("kernel", aten._scaled_dot_product_flash_attention_for_cpu.default)
def _flash_attention(
    func: OpOverload,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """What torch makes of the call on a CPU when it records a gradient or a graph, or under autocast."""
    if dropout_p or query.dtype == torch.float64 or not _suits(query, key, value, attn_mask, True):
        return NotImplemented
    both = _ATTENTION(query, key, value, attn_mask, is_causal, _scale(query, scale), True)
    # Both results have the strides that torch gives them.
    out = torch.empty_permuted(both[..., :-1].shape, stride_order(query), dtype=query.dtype, device=query.device)
    return out.copy_(both[..., :-1]), both[..., -1].transpose(1, 2).contiguous().transpose(1, 2)
