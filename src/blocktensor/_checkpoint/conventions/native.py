"""Our own convention, which holds any tensor. docs/file-format.md specifies it: a change there needs a new version."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._formats import Format, dtype_name, dtype_named, get_format
from ..._grid import Grid, counts, make_grid
from ..._packed import Layout
from ..._tensor import BlockTensor
from ..._tensor.core import check_dtype
from ..entries import Entry
from ..errors import CheckpointError, bad_file, blaming, brief
from ..files.fields import MAX_TENSORS, check_sizes, field, items, parse_json
from ..safetensors.settings import Settings
from ..safetensors.stored import U8, Pool, Stored, quantized
from ..target import Target

NAME = KEY = "blocktensor"
VERSION = 1
PART_PATTERN = r":(codes|scale|zero_point|offset|outer_scale|outer_divisor)$"
_OP = "its layout"


class _Kind(NamedTuple):
    """What a record says."""

    layout: Layout
    dtype: torch.dtype
    is_scalar: bool

    def record(self) -> dict[str, Any]:
        layout, fmt = self.layout, self.layout.format
        rank = 0 if self.is_scalar else len(layout.grid)
        record = {
            "format": {
                "name": fmt.name,
                "element": fmt.element,
                "block_size": fmt.block_size,
                "scale_dtype": dtype_name(fmt.scale_dtype),
                "scale_rule": fmt.scale_rule,
            },
            "shape": layout.shape[:rank],
            "dtype": dtype_name(self.dtype),
            "scale_dtype": dtype_name(layout.scale_dtype),
            "packed_dim": layout.dim,
            **_grid_record("", layout.grid),
        }
        outer = {**_grid_record("outer_", layout.outer_grid), "outer_divisor": layout.has_divisor}
        return record | outer if layout.has_outer else record

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "_Kind":
        given = field(record, "format", dict)
        fmt = Format(
            field(given, "name", str),
            field(given, "element", str),
            items(given, "block_size", int, None),
            dtype_named(field(given, "scale_dtype", str)),
            field(given, "scale_rule", str),
        )
        shape, dtype = check_sizes(items(record, "shape", int)), dtype_named(field(record, "dtype", str))
        check_dtype(_OP, "dtype", dtype)
        layout = Layout.of(get_format(_OP, fmt), _grid_of(record, "", shape or (1,)))._replace(
            scale_dtype=dtype_named(field(record, "scale_dtype", str)), dim=field(record, "packed_dim", int)
        )
        if layout.scale_dtype not in fmt._scale_dtypes or not 0 <= layout.dim < len(layout.grid):
            raise ValueError(f"{_OP}: scale_dtype or packed_dim does not fit {fmt.name} of shape {list(shape)}")
        if layout.has_outer:
            outer_grid = _grid_of(record, "outer_", layout.shape)
            layout = layout._replace(outer_grid=outer_grid, has_divisor=field(record, "outer_divisor", bool))
        return cls(layout, dtype, not shape)


def _grid_record(prefix: str, grid: Grid) -> dict[str, list[int]]:
    return {f"{prefix}block_size": [axis.block for axis in grid], f"{prefix}phase": [axis.phase for axis in grid]}


def _grid_of(record: dict[str, Any], prefix: str, shape: Sequence[int]) -> Grid:
    block_size, phase = (items(record, prefix + key, int, count=len(shape)) for key in ("block_size", "phase"))
    return make_grid(_OP, shape, block_size, phase, prefix)


def read_header(path: Path, text: str) -> dict[str, Any]:
    with blaming(path, "its blocktensor metadata"):
        header = parse_json(text)
        version = field(header, "version", int)
    if version != VERSION:
        cause = f"it is in version {brief(version)} of the convention, and this release reads version {VERSION}"
        raise bad_file(path, cause, "upgrade blocktensor")
    return header


def read(pool: Pool, settings: Settings | None = None) -> dict[str, Entry]:
    """Takes the dense tensors too, since they may be tied."""
    kinds: dict[str, tuple[Path, _Kind]] = {}
    ties: dict[str, tuple[Path, Any]] = {}
    # transformers gives every shard the header of the whole model.
    for text, path in {each[KEY]: path for path, each in pool.metadata.items() if KEY in each}.items():
        header = read_header(path, text)
        with blaming(path, "its blocktensor metadata"):
            records, tensors = items(header, "layouts", dict), field(header, "tensors", dict)
            ties |= {name: (path, twin) for name, twin in field(header, "ties", dict, {}).items()}
            if max(len(records), len(tensors)) > len(pool.tensors) + 1000 or len(ties) > MAX_TENSORS:
                raise ValueError("it lists more tensors than the files hold")
            layouts = dict(enumerate(map(_Kind.from_record, records)))
            for name in tensors:
                kind = layouts.get(field(tensors, name, int))
                if kind is None or kinds.setdefault(name, (path, kind))[1] != kind:
                    raise ValueError(f"{brief(name)} has no layout, or two")
    entries = {name: _entry(pool, Stored(path, name, U8, ()), kind) for name, (path, kind) in kinds.items()}
    for stored in pool.ending(":codes"):
        if stored.name.removesuffix(":codes") in pool:
            raise stored.fault("has no layout in the metadata")
    entries |= pool.rest()
    pool.tensors.clear()
    for name, (path, twin) in ties.items():
        if name in entries or not isinstance(twin, str) or twin not in entries:
            raise bad_file(path, f"{brief(name)} cannot be tied to {brief(twin)}")
        entries[name] = entries[twin]
    return entries


def _entry(pool: Pool, owner: Stored, kind: _Kind) -> Entry:
    name, order = owner.name, kind.layout.packed_last()
    layout = kind.layout.permute(order)
    codes = pool.take(f"{name}:codes", owner, [U8], layout.codes_shape)
    parts = {
        part: pool.take(f"{name}:{part}", owner, [dtype], counts(layout.grid_of(part))).read
        for part, dtype in layout.part_dtypes.items()
    }
    pool.take(name, owner, [U8])
    entry = quantized(layout, kind.dtype, codes.read, **parts).permuted([order.index(d) for d in range(len(order))])
    return entry.then(lambda vector: vector[0].detach(), shape=()) if kind.is_scalar else entry


def placeholder(name: str) -> Tensor:
    """Stands under a quantized tensor's own name. A loader that does not know the convention trips on its shape."""
    return torch.tensor(list(name.encode()), dtype=U8, device="cpu")


def placeholder_name(tensor: Tensor) -> str | None:
    is_candidate = type(tensor) is Tensor and tensor.dtype == U8 and tensor.ndim == 1 and len(tensor) < 4096
    return bytes(tensor.tolist()).decode(errors="replace") if is_candidate else None


class Native(Target):
    name = NAME
    keeps_ties = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._kinds: dict[str, _Kind] = {}
        self.extra: dict[str, Any] = {}  # for the header

    def flatten(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not isinstance(tensor, BlockTensor):
            return {name: tensor}
        layout = tensor._packed.layout._replace(start=0)
        try:
            check_sizes(layout.shape)
        except ValueError as error:
            raise CheckpointError(f"{brief(name)}: {error}; reshape it") from None
        self._kinds[name] = _Kind(layout, tensor.dtype, tensor.ndim == 0)
        rows = tensor._packed.permute(layout.packed_last())
        if rows.layout.start or rows.layout.shape[-1] * layout.format.bits % 8:
            rows = rows.clone(rows.layout._replace(start=0))  # with zeros in the bits that belong to no code
        parts = {"codes": rows.codes, **rows.parts}
        return {name: placeholder(name)} | {f"{name}:{part}": values for part, values in parts.items()}

    def metadata(self, names: Sequence[str], ties: Mapping[str, str]) -> dict[str, str]:
        layouts: dict[_Kind, int] = {}
        tensors = {name: layouts.setdefault(self._kinds[name], len(layouts)) for name in names if name in self._kinds}
        header = {"version": VERSION, "layouts": [kind.record() for kind in layouts], "tensors": tensors}
        return {KEY: json.dumps(header | {"ties": dict(sorted(ties.items()))} | self.extra, separators=(",", ":"))}

    def settings(self, entries: Mapping[str, Entry]) -> dict[str, Any] | None:
        return {"quant_method": NAME} if any(entry.layout for entry in entries.values()) else None
