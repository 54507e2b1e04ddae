"""Entries that are structural ops of other entries, so that they stay quantized and are computed only when read."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._packed import Packed
from .._tensor.core import wrap
from .entries import Entry


def _stand_in(entry: Entry) -> Tensor:
    meta = torch.device("meta")
    if entry.layout is None:
        return torch.empty(entry.shape, dtype=entry.dtype, device=meta)
    return wrap(Packed.empty(entry.layout, meta), entry.dtype)


def derived(function: Callable[..., Tensor], *entries: Entry) -> Entry:
    """The entry for a structural op on others. Running the op on the meta device gives its shape and layout."""
    result = Entry.of(function(*map(_stand_in, entries)))
    # A type that is read as dense keeps its name, for the notes. Its size in the file is that of this share.
    stored = next((each for each in entries if each.stored is not None), None)
    return replace(
        result,
        read=lambda: function(*(each.read() for each in entries)),
        stored=stored and stored.stored._replace(nbytes=stored.nbytes * result.numel // stored.numel),
    )


def alike(entries: Sequence[Entry]) -> Sequence[Entry]:
    """The entries as they are if one tensor can hold them all, and otherwise in dense float32."""
    is_one_kind = len({(each.layout and each.layout.format, each.dtype) for each in entries}) == 1
    return entries if is_one_kind else [each.dense(torch.float32) for each in entries]


def permuted(entry: Entry, order: Sequence[int]) -> Entry:
    """Permute the dims of a quantized or a dense entry."""
    if entry.layout is not None:
        return entry.permuted(order)
    shape = tuple(entry.shape[dim] for dim in order)
    return entry.then(lambda tensor: tensor.permute(*order).contiguous(), shape=shape, stored=entry.stored)
