"""torchao: MX, NVFP4 and FP8 tensors, described in the safetensors header."""

import math
from pathlib import Path
from typing import Any

from ..._formats import E8M0, dtype_named, formats
from ..._grid import make_grid
from ..._interop.torchao import MX_ELEMENTS, unswizzle
from ..._packed import Layout, bits
from ..._tensor.core import check_dtype
from ..entries import Entry
from ..errors import bad_file, blaming, brief
from ..files.fields import field, items, parse_json, positive
from ..safetensors.settings import Settings
from ..safetensors.stored import E4M3, F32, U8, Pool, Stored, layout_of, quantized, scale_shape

NAME = "torchao"
KEY = "tensor_names"
_FORMAT_OF = {str(element).removeprefix("torch."): name for name, element in MX_ELEMENTS.items()}


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    records = {name: (path, text) for path, metadata in pool.metadata.items() for name, text in metadata.items()}
    entries: dict[str, Entry] = {}
    for name, (path, text) in records.items():
        if "." in name and text.startswith("{"):
            with blaming(path, brief(name)):
                entries |= _read_one(pool, path, name, parse_json(text))
    pool.refuse_leftovers(["_qdata", "._weight_scale"])
    return entries


def _type_name(record: dict[str, Any], key: str) -> str:
    return record[key] if isinstance(record.get(key), str) else field(field(record, key, dict), "_data", str)


def _read_one(pool: Pool, path: Path, name: str, record: dict[str, Any]) -> dict[str, Entry]:
    kind, (module, _, leaf) = field(record, "_type", str), name.rpartition(".")
    prefix = f"{module}._{leaf}_"
    # The header of every shard describes the whole model.
    if kind == "Tensor" or not any(prefix + part in pool for part in ("qdata", "scale")):
        return {}
    if kind not in ("MXTensor", "NVFP4Tensor", "Float8Tensor"):
        cause = f"{brief(name)} is a torchao {brief(kind)}, which is not supported"
        raise bad_file(path, cause, "use an MX, NVFP4 or float8 checkpoint")
    data, parts = field(record, "_data", dict), items(record, "_tensor_data_names", str)
    owner = pool.tensors.get(f"{prefix}qdata") or pool.tensors[f"{prefix}scale"]
    dtype = dtype_named(_type_name(data, "dtype" if kind == "Float8Tensor" else "orig_dtype"))
    check_dtype("its record", "the dtype", dtype)
    if kind == "Float8Tensor":
        codes = pool.take_matrix(f"{prefix}qdata", owner, E4M3)
        block_size = items(data, "block_size", int, count=len(codes.shape))
        fmt = formats()["fp8" if block_size[-1] >= codes.shape[-1] else "fp8_block"]
        layout = layout_of(owner, fmt, codes.shape, block_size)
        scale = pool.take(f"{prefix}scale", owner, [F32], scale_shape(layout))
        return {name: quantized(layout, dtype, codes.read, scale=scale.read)}

    element = None if kind == "NVFP4Tensor" else _type_name(data, "elem_dtype")
    if element is not None and element not in _FORMAT_OF:
        raise ValueError(f"its element type {brief(element)} is unknown")
    fmt = formats()["nvfp4" if element is None else _FORMAT_OF[element]]
    codes = pool.take_matrix(f"{prefix}qdata", owner, MX_ELEMENTS[fmt.name] if fmt.bits == 8 else U8)
    shape = (*codes.shape[:-1], codes.shape[-1] * (2 if fmt.bits == 4 else 1))
    layout = layout_of(owner, fmt, shape, (positive(data, "block_size"),))
    readers = {"scale": _scale_reader(pool, owner, f"{prefix}scale", layout, data)}
    entries = {}
    if layout.has_outer and "per_tensor_scale" in parts:
        outer = pool.tensors.get(f"{prefix}per_tensor_scale")
        per_expert = (shape[0], 1, 1) if len(shape) == 3 and outer and math.prod(outer.shape) > 1 else ()
        readers["outer_scale"] = pool.take(f"{prefix}per_tensor_scale", owner, [F32], per_expert).read
        layout = layout._replace(outer_grid=make_grid("load", shape, (-1, -1) if per_expert else None))
    if "act_per_tensor_scale" in parts:
        scale = pool.take(f"{prefix}act_per_tensor_scale", owner, [F32])
        entries[f"{module}.input_scale"] = Entry(scale.shape, F32, None, scale.read)
    # 6-bit codes are stored one to a byte.
    read_codes = (lambda: bits.pack(codes.read() & 0x3F, 6)) if fmt.bits == 6 else codes.read
    return entries | {name: quantized(layout, dtype, read_codes, **readers)}


def _scale_reader(pool: Pool, owner: Stored, name: str, layout: Layout, data: dict[str, Any]) -> Any:
    dtypes, shape = [layout.scale_dtype, U8] if layout.scale_dtype == E8M0 else [E4M3], scale_shape(layout)
    if not field(data, "is_swizzled_scales", bool, False):
        return pool.take(name, owner, dtypes, shape).read
    stored = pool.take(name, owner, dtypes)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if math.prod(stored.shape) != -(-rows // 128) * -(-columns // 4) * 512:
        raise stored.fault(f"has shape {list(stored.shape)}, which does not hold {list(shape)} swizzled scales")
    return lambda: unswizzle(stored.read().view(U8), rows, columns).reshape(shape)
