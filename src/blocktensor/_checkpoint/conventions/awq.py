"""AWQ in its GEMM layout: 4-bit codes of shape [in, out], packed along the output in an interleaved order."""

from functools import partial

import torch
from torch import Tensor

from ..._packed import bits
from ..entries import Entry
from ..errors import bad_file, brief
from ..safetensors.settings import Settings
from ..safetensors.stored import Pool, Stored, as_bytes, quantized
from . import groups
from .dense import WAY_OUT
from .groups import Groups, Scheme, Schemes

NAME = "awq"
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its 8 outputs


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    name = "llm-awq" if settings.values.get("backend") == "llm-awq" else groups.layout_name(settings, "gemm")
    if name != "gemm":
        cause = f"its AWQ weights are packed as {brief(name)}, which is not supported"
        raise bad_file(settings.path, cause, "use a checkpoint whose version is gemm, or the unquantized one")
    schemes = Schemes(settings, Scheme(bits=4, group_size=128, is_symmetric=False))
    for scheme in (scheme for scheme in schemes if scheme.bits != 4):
        raise bad_file(settings.path, f"AWQ with {scheme.bits} bits is not supported", WAY_OUT)
    entries = {
        groups.weight_name(pool, owner): _weight(pool, owner, schemes, settings.dtype)
        for owner in pool.ending(groups.MARK)
    }
    groups.refuse_leftovers(pool)
    return entries


def _weight(pool: Pool, owner: Stored, schemes: Schemes, dtype: torch.dtype) -> Entry:
    own = Groups.take(pool, pool.take(owner.name, owner, [torch.int32]))
    (columns, words), (count, outputs) = owner.shape, own.scales.shape

    def geometry(scheme: Scheme) -> tuple[int, int] | None:
        size = groups.group_size_of(scheme, columns, count)
        return (columns, size) if size and outputs == 8 * words == 8 * own.zeros.shape[1] else None

    scheme, is_certain = schemes.choose(owner, geometry)
    _, size = geometry(scheme) or (0, 0)
    layout, parts = own.describe(scheme, is_certain, columns, size, _zeros)
    return quantized(layout, dtype, partial(_codes, owner), **parts)


def _zeros(words: Tensor) -> Tensor:
    nibbles = bits.unpack(as_bytes(words).view(*words.shape, 4), 4, 0, 8)
    return nibbles[..., _NIBBLES].flatten(1)


def _codes(stored: Stored) -> Tensor:
    """Transpose whole words first, so that each later step runs along the input."""
    words = stored.read().t().contiguous()
    if words.shape[1] % 2:
        words = torch.nn.functional.pad(words, (0, 1))
    even, odd = words[:, 0::2].contiguous(), words[:, 1::2].contiguous()
    codes = torch.empty(len(words), 8, even.shape[1], dtype=torch.uint8, device=words.device)
    for output, nibble in enumerate(_NIBBLES):
        codes[:, output] = ((even >> 4 * nibble) & 15) | ((odd >> 4 * nibble) << 4)
    return codes
