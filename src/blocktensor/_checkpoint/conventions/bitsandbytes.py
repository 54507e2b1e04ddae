"""bitsandbytes: NF4 and FP4 in blocks over the flattened weight, and int8 with a scale for each row."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._formats import dtype_named, formats
from ..._packed import Layout, bits
from ..._tensor.core import check_dtype
from ..entries import Entry, module_of
from ..errors import blaming, brief
from ..files.fields import NUMBER, check_sizes, field, items, parse_json, positive
from ..safetensors.settings import Settings
from ..safetensors.stored import F32, FLOATS, U8, Pool, Stored, as_bytes, layout_of, quantized, scale_shape
from .dense import WAY_OUT
from .integers import Reader

NAME = "bitsandbytes"
_STATE = ".quant_state.bitsandbytes__"
_FORMATS = {"nf4": "nf4", "fp4": "bnb_fp4"}
MARKS = (*(_STATE + kind for kind in _FORMATS), ".absmax", ".quant_map", ".SCB")
_STORAGE = (U8, torch.int8, *FLOATS, torch.float64)  # `bnb_4bit_quant_storage` only relabels the bytes
_MAX_STATE_BYTES = 4096
_INVERSE_127 = 7.874015718698502e-3  # the library multiplies by this float32


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    entries = {}
    for state in pool.ending(*(_STATE + kind for kind in _FORMATS)):
        name, _, kind = state.name.rpartition(_STATE)
        entries[name] = _four_bits(pool, name, kind, pool.take(state.name, state, [U8]), settings)
    for scale in pool.ending(".SCB"):
        entries[f"{module_of(scale.name)}.weight"] = _eight_bits(pool, scale, settings.dtype)
    pool.refuse_leftovers([*MARKS, ".nested_absmax", ".nested_quant_map", ".weight_format", ".weight_packed"])
    return entries


def _four_bits(pool: Pool, name: str, kind: str, state: Stored, settings: Settings) -> Entry:
    with blaming(state.path, brief(state.name)):
        if state.nbytes > _MAX_STATE_BYTES:
            raise ValueError(f"it is longer than the limit of {_MAX_STATE_BYTES} bytes")
        fields = parse_json(state.peek("u1").tobytes())
        shape, block = check_sizes(items(fields, "shape", int)), positive(fields, "blocksize")
        if field(fields, "quant_type", str) != kind or not shape or 0 in shape:
            raise ValueError(f"it does not describe a weight in {kind}")
        dtype = dtype_named(field(fields, "dtype", str))
        check_dtype("its record", "the dtype", dtype)
        absmax = _absmax(pool, name, state, fields, -(-math.prod(shape) // block))
    codes = pool.take(name, state, _STORAGE)
    if codes.nbytes != bits.byte_count(math.prod(shape), 4):
        raise codes.fault(f"has {codes.nbytes} bytes, which do not hold a weight of {list(shape)}")
    pool.take(f"{name}.quant_map", state, FLOATS, [16])  # the library's kernels, too, use their own table
    # Blocks run on from one row to the next. Smaller ones that divide both lengths hold the same values.
    size = math.gcd(shape[-1], block)
    layout = layout_of(codes, formats()[_FORMATS[kind]], shape, (size,))
    scale = partial(_scales, absmax, block // size, layout)
    return quantized(layout, settings.dtype if settings.method else dtype, partial(_codes, codes, shape), scale=scale)


def _absmax(pool: Pool, name: str, state: Stored, fields: dict[str, Any], count: int) -> Reader:
    """A reader of the float32 scales. With double quantization they are themselves quantized, in blocks."""
    if f"{name}.nested_absmax" not in pool:
        stored = pool.take(f"{name}.absmax", state, FLOATS, [count])
        return lambda: stored.read().float()
    block, offset = positive(fields, "nested_blocksize"), field(fields, "nested_offset", NUMBER)
    if field(fields, "nested_dtype", str) != "float32" or not abs(offset) < 2.0**127:
        raise ValueError("its nested scales are not finite float32")
    codes = pool.take(f"{name}.absmax", state, [U8], [count])
    table = pool.take(f"{name}.nested_quant_map", state, [F32], [256])
    outer = pool.take(f"{name}.nested_absmax", state, [F32], [-(-count // block)])
    return lambda: table.read()[codes.read().int()] * _repeated(outer.read(), block, count) + float(offset)


def _repeated(values: Tensor, times: int, count: int) -> Tensor:
    """The first `count` of the values, if each is repeated so many times."""
    values = values.reshape(-1)
    return values if times == 1 else values.repeat_interleave(min(times, count))[:count]


def _scales(absmax: Reader, times: int, layout: Layout) -> Tensor:
    return _repeated(absmax(), times, math.prod(scale_shape(layout)))


def _codes(stored: Stored, shape: tuple[int, ...]) -> Tensor:
    """The library puts the first of two codes into the high nibble, and does not start each row on a byte."""
    data = as_bytes(stored.read())
    data = (data >> 4).bitwise_or_(data << 4)
    if shape[-1] % 2:
        return bits.pack(bits.unpack(data, 4, 0, math.prod(shape)).reshape(shape), 4)
    return data


def _eight_bits(pool: Pool, scale: Stored, dtype: torch.dtype) -> Entry:
    module = module_of(scale.name)
    codes = pool.take_matrix(f"{module}.weight", scale, torch.int8)
    if (order := pool.tensors.pop(f"{module}.weight_format", None)) is not None and order.peek("u1").any():
        raise order.fault("says that the codes are in the tiles of a GPU kernel", WAY_OUT)
    pool.take(scale.name, codes, FLOATS, codes.shape[:-1])
    layout = layout_of(codes, formats()["int8"], codes.shape, (-1,))
    return quantized(layout, dtype, codes.read, scale=lambda: scale.read().float() * _INVERSE_127)
