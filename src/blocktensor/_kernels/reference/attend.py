"""Attention in plain torch, a tile of queries and keys at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._grid import pieces
from ..._packed import Packed
from ..._packed.codec import decode

_QUERY_TILE = 256
_LEAST_KEY_TILE = 64


class Scoring(NamedTuple):
    """How the product of query `i` and key `j` becomes a score. The fields apply in this order."""

    scale: float  # multiplies the product
    softcap: float | None = None  # positive: the score becomes softcap * tanh(score / softcap)
    mask: Tensor | None = None  # [B, H, L, S], with any strides: bool hides a key where False, and floats are added
    diagonal: int | None = None  # hides the keys j > i + diagonal; 0 is torch's is_causal, and S - L suits a cache
    window: int | None = None  # positive, and only with a diagonal: also hides the keys j <= i + diagonal - window
    sinks: Tensor | None = None  # float32 [H], contiguous: for each head, one more score, whose value is zero


def _dense(states: Tensor | Packed, start: int, count: int, dtype: torch.dtype) -> Tensor:
    tile = states.narrow(2, start, count)
    return (decode(tile, tile.unpack()) if isinstance(tile, Packed) else tile).to(dtype)


def _scores(products: Tensor, scoring: Scoring, rows: range, columns: range) -> Tensor:
    scores = products * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if scoring.mask is not None:
        mask = scoring.mask[..., rows.start : rows.stop, columns.start : columns.stop]
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    if scoring.diagonal is not None:
        i, j = (torch.arange(r.start, r.stop, dtype=torch.int64, device=scores.device) for r in (rows, columns))
        behind = i[:, None] + scoring.diagonal - j
        hidden = behind < 0 if scoring.window is None else (behind < 0) | (behind >= scoring.window)
        scores = scores.masked_fill(hidden, -math.inf)
    return scores


def attention(
    query: Tensor, keys: Tensor | Packed, values: Tensor | Packed, out: Tensor, scoring: Scoring, log_sum: Tensor | None
) -> None:
    batch, heads, length, size = query.shape
    _, groups, total, _ = keys.layout.shape if isinstance(keys, Packed) else keys.shape
    dtype = torch.promote_types(out.dtype, torch.float32)
    for top in range(0, length, _QUERY_TILE):
        rows = range(top, min(top + _QUERY_TILE, length))
        first, last = 0, total
        if scoring.diagonal is not None:
            last = min(rows.stop + scoring.diagonal, total)
            first = 0 if scoring.window is None else max(top + scoring.diagonal - scoring.window + 1, 0)
        # The queries of one KV head are the rows of one matrix.
        grouped = query[:, :, top : rows.stop].to(dtype).reshape(batch, groups, heads // groups * len(rows), size)
        largest = grouped.new_full((batch, heads, len(rows), 1), torch.finfo(dtype).min)
        weight, mixed = torch.zeros_like(largest), grouped.new_zeros(batch, heads, len(rows), out.shape[3])
        if scoring.sinks is not None:
            largest = torch.maximum(largest, sinks := scoring.sinks.view(heads, 1, 1))
            weight = (sinks - largest).exp()
        step = max(pieces.size(batch * max(heads * len(rows), groups * size)), _LEAST_KEY_TILE)
        for start in range(first, last, step):
            columns = range(start, min(start + step, last))
            products = grouped @ _dense(keys, start, len(columns), dtype).mT
            scores = _scores(products.view(batch, heads, len(rows), -1), scoring, rows, columns)
            before, largest = largest, torch.maximum(largest, scores.amax(-1, keepdim=True))
            decay, shares = (before - largest).exp(), (scores - largest).exp()
            added = shares.view(products.shape) @ _dense(values, start, len(columns), dtype)
            weight, mixed = weight * decay + shares.sum(-1, keepdim=True), mixed * decay + added.view(mixed.shape)
        out[:, :, top : rows.stop] = mixed / weight.where(weight != 0, 1)
        if log_sum is not None:
            log_sum[:, :, top : rows.stop] = (largest + weight.log())[..., 0]
