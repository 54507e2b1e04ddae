"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it.

`qweight` is [in, out] with each column packed as a bit stream along the input, so its transpose is our own packing.
"""

import re
from functools import partial

import torch
from torch import Tensor

from ..._packed import bits
from ..entries import Entry, module_of
from ..errors import bad_file, brief
from ..safetensors.settings import Settings
from ..safetensors.stored import Pool, Stored, as_bytes, quantized
from . import groups
from .groups import Groups, Scheme, Schemes
from .integers import GroupIndex

NAME = "gptq"
_V1, _V2 = "gptq", "gptq_v2"
_WORDS = (torch.int32, torch.int8, torch.int16, torch.int64)
# GPTQModel packs an embedding as a linear layer whose input is the vocabulary.
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|embeddings?)")
_WAY_OUT = f"use a checkpoint whose format is {_V1} or {_V2}, or the unquantized one"


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    name = "marlin" if settings.values.get("is_marlin_format") else groups.layout_name(settings, _V1)
    if name not in (_V1, _V2):
        raise bad_file(
            settings.path, f"its GPTQ weights are repacked as {brief(name)}, which is not supported", _WAY_OUT
        )
    schemes = Schemes(settings, Scheme(bits=4, group_size=128, is_symmetric=True))
    for scheme in (scheme for scheme in schemes if scheme.bits in (5, 6, 7)):  # writers disagree on their packing
        raise bad_file(settings.path, f"GPTQ with {scheme.bits} bits is not supported", "use 2, 3, 4 or 8 bits")
    entries = {
        groups.weight_name(pool, owner): _weight(pool, owner, schemes, name == _V1, settings.dtype)
        for owner in pool.ending(groups.MARK)
    }
    groups.refuse_leftovers(pool)
    return entries


def _weight(pool: Pool, owner: Stored, schemes: Schemes, is_v1: bool, dtype: torch.dtype) -> Entry:
    module, width = module_of(owner.name), 8 * pool.take(owner.name, owner, _WORDS).dtype.itemsize
    own = Groups.take(pool, owner)
    count, outputs = own.scales.shape
    index = GroupIndex.of(pool.take(f"{module}.g_idx", owner, [torch.int32])) if f"{module}.g_idx" in pool else None

    def geometry(scheme: Scheme) -> tuple[int, int] | None:
        columns = owner.shape[0] * width // scheme.bits if index is None else index.stored.nbytes // 4
        words = (-(-columns * scheme.bits // width), outputs, -(-outputs * scheme.bits // width))
        size = groups.group_size_of(scheme, columns, count)
        if size is None or (*owner.shape, own.zeros.shape[1]) != words or (width != 32 and 8 % scheme.bits):
            return None
        return (columns, size) if index is None or index.group_size == size else None

    scheme, is_certain = schemes.choose(owner, geometry)
    columns, size = geometry(scheme) or (0, 0)
    layout, parts = own.describe(scheme, is_certain, columns, size, partial(_zeros, scheme.bits, outputs, is_v1))
    entry = (quantized if index is None else index.entry)(layout, dtype, partial(_codes, owner, scheme.bits), **parts)
    return entry.permuted([1, 0]) if _EMBEDDING.fullmatch(module) else entry


def _codes(stored: Stored, count: int) -> Tensor:
    codes = as_bytes(stored.read().t())
    return codes ^ 0x80 if count == 8 else codes  # our 8-bit codes are two's complement


def _zeros(count: int, outputs: int, is_v1: bool, words: Tensor) -> Tensor:
    """Version 1 stores each zero point minus one.

    Where codes do not straddle words, GPTQModel subtracts from whole words, so a zero point of 0 borrows from its
    neighbour. Adding to whole words undoes that, and agrees with adding to each field in all other cases.
    """
    if is_v1 and 8 % count == 0:
        words = words + sum(1 << place for place in range(0, 8 * words.itemsize, count))
    zeros = bits.unpack(as_bytes(words).view(len(words), -1), count, 0, outputs)
    return (zeros + 1) & ((1 << count) - 1) if is_v1 and 8 % count else zeros
