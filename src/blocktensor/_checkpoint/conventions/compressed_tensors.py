"""Reading compressed-tensors, the convention of llm-compressor and vLLM."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._formats import E8M0, formats
from ..._grid import counts, make_grid
from ..._packed import bits
from ..entries import Entry, module_of
from ..errors import bad_file, blaming, brief
from ..files.fields import field, items, positive
from ..safetensors.settings import Settings
from ..safetensors.stored import E4M3, F32, FLOATS, U8, Pool, Stored, as_bytes, layout_of, quantized, scale_shape
from .block_fp8 import tiled
from .integers import GroupIndex, integer_format

NAME = "compressed-tensors"
_PARTS = (".weight_packed", ".weight_scale", ".weight_global_scale", ".weight_shape")
_MAX_SCHEMES = 64


class Scheme(NamedTuple):
    """The `weights` of a config group."""

    type: str
    bits: int
    block_size: tuple[int, ...]
    is_symmetric: bool = True


def _scheme(weights: dict[str, Any]) -> Scheme:
    strategy = field(weights, "strategy", str, "group" if weights.get("group_size") else "tensor")
    if strategy in ("group", "tensor_group") and weights.get("group_size") != -1:
        block_size = (1, positive(weights, "group_size"))
    elif strategy == "block":
        block_size = items(weights, "block_structure", int, count=2)
        make_grid("block_structure", (1, 1), block_size)
    elif strategy in ("group", "channel", "tensor"):
        block_size = (-1 if strategy == "tensor" else 1, -1)
    else:
        raise ValueError(f"the strategy {brief(strategy)} is not supported")
    kind, count = field(weights, "type", str, "int"), positive(weights, "num_bits", 8)
    scheme = Scheme(kind, count, block_size, field(weights, "symmetric", bool, True))
    if not (2 <= count <= 8 if kind == "int" else kind == "float" and count in (4, 8) and scheme.is_symmetric):
        raise ValueError(f"weights of type {brief(kind)} with {count} bits are not supported")
    return scheme


def _schemes(values: dict[str, Any]) -> dict[Scheme, set[str]]:
    """Each scheme, with its targets."""
    if field(values, "transform_config", dict, None):
        raise ValueError("it has a transform_config, and rotated weights are not supported")
    if field(field(values, "sparsity_config", dict, {}), "format", str, "dense") != "dense":
        raise ValueError("it has a sparsity_config, and sparse storage is not supported")
    schemes: dict[Scheme, set[str]] = {}
    groups = field(values, "config_groups", dict, {})
    for group in (field(groups, name, dict) for name in groups):
        if weights := field(group, "weights", dict, None):
            schemes.setdefault(_scheme(weights), set()).update(items(group, "targets", str, ()))
    if len(schemes) > _MAX_SCHEMES:
        raise ValueError(f"it has {len(schemes)} schemes, more than the limit of {_MAX_SCHEMES}")
    return schemes


def read(pool: Pool, settings: Settings) -> dict[str, Entry]:
    with blaming(settings.path):
        schemes = _schemes(settings.values)
    entries = {}
    for owner in pool.ending(".weight_packed", ".weight"):
        if owner.name.endswith("packed") or owner.dtype in (E4M3, torch.int8):
            name = f"{module_of(owner.name)}.weight"
            if name != owner.name and name in pool:
                raise owner.fault(f"stands beside {brief(name)}")
            entries[name] = _read_weight(pool, name, owner, schemes, settings)
    for stored in pool.ending(".weight_scale"):
        if stored.name.removesuffix("_scale") in pool:
            raise stored.fault("belongs to a weight that is not compressed", "save it with save_compressed=True")
    pool.refuse_leftovers([*_PARTS, ".weight_zero_point", ".weight_g_idx"])
    return entries


def _read_weight(pool: Pool, name: str, owner: Stored, schemes: dict[Scheme, set[str]], settings: Settings) -> Entry:
    if len(owner.shape) != 2:
        raise owner.fault(f"has shape {list(owner.shape)}, but a matrix is needed")
    shape = (owner.shape[0], owner.shape[1] * (2 if owner.dtype == U8 else 1))
    if owner.dtype == torch.int32:
        shape = tuple(pool.take(f"{name}_shape", owner, [torch.int64, torch.int32], [2]).read().tolist())
        if shape[0] != owner.shape[0] or not 0 <= shape[1] <= 16 * owner.shape[1]:
            raise owner.fault(f"has shape {list(owner.shape)}, which cannot hold a weight of {list(shape)}")
    scheme = _choose(pool, name, owner, shape, schemes, settings)
    if scheme.type == "int":
        return _integers(pool, name, owner, shape, scheme, settings.dtype)
    scale_dtype = pool.tensors.get(f"{name}_scale", owner).dtype
    if scheme.bits == 8 and scale_dtype not in (U8, E8M0):
        entry = tiled(pool, owner, f"{name}_scale", settings.dtype, scheme.block_size)
    else:
        fmt = formats()["mxfp8_e4m3" if scheme.bits == 8 else "nvfp4" if scale_dtype == E4M3 else "mxfp4"]
        layout = layout_of(owner, fmt, shape, scheme.block_size)
        parts = {"scale": pool.take(f"{name}_scale", owner, [U8, fmt.scale_dtype], scale_shape(layout)).read}
        if layout.has_outer:
            layout = layout._replace(has_divisor=True)
            parts["outer_divisor"] = pool.take(f"{name}_global_scale", owner, [F32], ()).read
        entry = quantized(layout, settings.dtype, pool.tensors.pop(owner.name).read, **parts)
    _drop_zeros(pool, name)
    return entry


def _choose(
    pool: Pool, name: str, owner: Stored, shape: tuple[int, ...], schemes: dict[Scheme, set[str]], settings: Settings
) -> Scheme:
    """Pick a weight's scheme by the dtypes and shapes of its tensors.

    The config's targets are compared only as plain names. They may be regular expressions, and one from a file could
    backtrack without end.
    """

    def holds_codes(scheme: Scheme) -> bool:
        if owner.dtype == torch.int32:
            return scheme.type == "int" and owner.shape[1] == -(-shape[1] * scheme.bits // 32)
        return scheme[:2] == {U8: ("float", 4), E4M3: ("float", 8), torch.int8: ("int", 8)}.get(owner.dtype)

    def scale_counts(scheme: Scheme) -> tuple[int, ...]:
        return counts(make_grid("load", shape, scheme.block_size))

    fitting = list(filter(holds_codes, schemes))
    if not fitting:
        raise bad_file(settings.path, f"none of its config_groups fits {brief(owner.name)}")
    if len(fitting) > 1:
        found = (1, 1, *pool.tensors.get(f"{name}_scale", owner).shape)[-2:]
        for test in (
            lambda scheme: module_of(name) in schemes[scheme],
            lambda scheme: scale_counts(scheme) == found,
            lambda scheme: scheme.is_symmetric == (f"{name}_zero_point" not in pool),
        ):
            fitting = list(filter(test, fitting)) or fitting
        grids = {(s.bits, *(axis.tight() for axis in make_grid("load", shape, s.block_size))) for s in fitting}
        if len(grids) > 1 and scale_counts(fitting[0]) == found:
            raise bad_file(settings.path, f"several config_groups fit {brief(name)}", "name its module in the targets")
    return fitting[0]


def _drop_zeros(pool: Pool, name: str) -> None:
    """Discard the zero point that older files store even for a symmetric weight."""
    stored = pool.tensors.pop(f"{name}_zero_point", None)
    if stored is not None and bool(as_bytes(stored.read()).any()):
        raise stored.fault("is not zero, but the config says that the weights are symmetric")


def _integers(
    pool: Pool, name: str, owner: Stored, shape: tuple[int, ...], scheme: Scheme, dtype: torch.dtype
) -> Entry:
    fmt, is_packed = integer_format(scheme.bits, scheme.is_symmetric), owner.dtype == torch.int32
    layout = layout_of(owner, fmt, shape, scheme.block_size, pool.tensors.get(f"{name}_scale", owner).dtype)
    rows, groups = scale_shape(layout)
    parts = {"scale": pool.take(f"{name}_scale", owner, FLOATS, (rows, groups)).read}
    if scheme.is_symmetric:
        _drop_zeros(pool, name)
    elif is_packed and scheme.block_size[0] == 1:
        packed = pool.take(f"{name}_zero_point", owner, [torch.int32], (-(-rows * scheme.bits // 32), groups))
        parts["zero_point"] = partial(_unpacked_zero_points, packed, scheme.bits, rows)
    else:
        parts["zero_point"] = pool.take(f"{name}_zero_point", owner, [torch.int8], (rows, groups)).read
    codes = pool.tensors.pop(owner.name)
    # Packed codes are offset by half their range, but our 8-bit ones are two's complement.
    read_codes = (lambda: as_bytes(codes.read()) ^ 0x80) if is_packed and scheme.bits == 8 else codes.read
    if f"{name}_g_idx" not in pool:
        return quantized(layout, dtype, read_codes, **parts)
    index = GroupIndex.of(pool.take(f"{name}_g_idx", owner, [torch.int32], shape[1:]))
    return index.entry(layout, dtype, read_codes, **parts)


def _unpacked_zero_points(stored: Stored, count: int, rows: int) -> Tensor:
    """Unpack integer zero points, which are packed along the output dim, unlike the codes."""
    columns = as_bytes(stored.read().t()).view(stored.shape[1], 4 * stored.shape[0])
    return (bits.unpack(columns, count, 0, rows) - (1 << (count - 1))).view(torch.int8).t().contiguous()
