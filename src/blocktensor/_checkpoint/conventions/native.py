"""Our own convention, which holds any tensor. docs/file-format.md specifies it: a change there needs a new version."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._formats import Format, dtype_name, dtype_named, get_format
from ..._grid import Grid, counts, make_grid, whole_grid
from ..._packed import PARTS, Layout
from ..._packed.layout import GridRecord, format_from_record
from ..._tensor import BlockTensor
from ..._tensor.act_order import ORDER_DTYPE, Sorted, check_order, sorted_form, unsorted_layout
from ..._tensor.core import check_dtype
from ..entries import Checkpoint, Entry, entries_of
from ..errors import CheckpointError, bad_file, blaming, brief
from ..files.fields import MAX_TENSORS, check_sizes, field, items, parse_json
from ..safetensors.settings import Settings
from ..safetensors.stored import U8, Pool, Stored, quantized
from ..target import Notes, Target

NAME = KEY = "blocktensor"
VERSIONS = (1, 2)  # each file has the oldest one that can hold its tensors
PART_PATTERN = f":(codes|order|{'|'.join(PARTS)})$"
_OP = "its layout"
_FORMAT_KEYS = ("name", "element", "block_size", "scale_dtype", "scale_rule", "outer_block_size")


class _Kind(NamedTuple):
    """An item of the header's "layouts": a `Layout.record()` under JSON keys, with the tensor's dtype and rank.

    The JSON leaves out what is implied. Rows start on a byte, and only some formats have an outer grid.
    """

    layout: Layout
    dtype: torch.dtype
    is_scalar: bool
    is_act_order: bool = False  # if so, `layout` is that of the data as it is sorted along the packed dim

    @property
    def version(self) -> int:
        return 2 if self.is_act_order else self.layout.format._version

    def to_json(self) -> dict[str, object]:
        fmt, grid, outer_grid, scale_dtype, has_divisor, dim, _ = self.layout.record()
        fields = {
            "format": dict(zip(_FORMAT_KEYS, fmt, strict=False)),
            "shape": () if self.is_scalar else self.layout.shape,
            "dtype": dtype_name(self.dtype),
            "scale_dtype": scale_dtype,
            "packed_dim": dim,
            **_grid_json("", grid),
            **({"act_order": True} if self.is_act_order else {}),
        }
        outer = {**_grid_json("outer_", outer_grid), "outer_divisor": has_divisor}
        return fields | outer if self.layout.has_outer else fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "_Kind":
        format_record = _format_record(field(fields, "format", dict))
        fmt = get_format(_OP, format_from_record(format_record))
        shape, dtype = check_sizes(items(fields, "shape", int)), dtype_named(field(fields, "dtype", str))
        check_dtype(_OP, "dtype", dtype)
        sizes, has_outer = shape or (1,), fmt._has_outer
        record = (
            format_record,
            _grid_of(fields, "", sizes),
            _grid_of(fields, "outer_", sizes) if has_outer else whole_grid(sizes),
            dtype_name(dtype_named(field(fields, "scale_dtype", str))),
            has_outer and field(fields, "outer_divisor", bool),
            field(fields, "packed_dim", int),
            0,
        )
        is_act_order = field(fields, "act_order", bool, False)
        if is_act_order and (len(shape) not in (2, 3) or fields["packed_dim"] < len(shape) - 2):
            raise ValueError(f"{_OP}: act_order needs matrices that are packed along one of their own dims")
        try:
            return cls(Layout.from_record(record, _OP), dtype, not shape, is_act_order)
        except ValueError:  # the other fields were checked as they were decoded
            cause = f"scale_dtype or packed_dim does not fit {fmt.name} of shape {list(shape)}"
            raise ValueError(f"{_OP}: {cause}") from None


def _format_record(fields: dict[str, Any]) -> list[Any]:
    return [
        items(fields, key, int, None) if key.endswith("block_size") else field(fields, key, str) for key in _FORMAT_KEYS
    ]


def format_json(fmt: Format) -> dict[str, object]:
    record = Layout.of(fmt, whole_grid([1])).record()[0]
    return dict(zip(_FORMAT_KEYS, (list(each) if isinstance(each, tuple) else each for each in record), strict=False))


def format_of(fields: dict[str, Any]) -> Format:
    return get_format(_OP, format_from_record(_format_record(fields)))


def is_part(name: str) -> bool:
    return re.search(PART_PATTERN, name) is not None


def _grid_json(prefix: str, grid: GridRecord) -> dict[str, list[int]]:
    _, block_size, phase = map(list, zip(*grid, strict=True))
    return {f"{prefix}block_size": block_size, f"{prefix}phase": phase}


def _grid_of(fields: dict[str, Any], prefix: str, shape: Sequence[int]) -> Grid:
    block_size, phase = (items(fields, prefix + key, int, count=len(shape)) for key in ("block_size", "phase"))
    return make_grid(_OP, shape, block_size, phase, prefix)


def read_header(path: Path, text: str) -> dict[str, Any]:
    with blaming(path, "its blocktensor metadata"):
        header = parse_json(text)
        version = field(header, "version", int)
    if version not in VERSIONS:
        cause = f"it is in version {brief(version)} of the convention, and this release reads up to {VERSIONS[-1]}"
        raise bad_file(path, cause, "upgrade blocktensor")
    return header


def read(pool: Pool, settings: Settings | None = None) -> dict[str, Entry]:
    """Read all of the pool's tensors.

    Unlike other conventions this takes the dense ones too, since they may be tied.
    """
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
            layouts = dict(enumerate(map(_Kind.from_json, records)))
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
    entry = quantized(layout, kind.dtype, codes.read, **parts)
    if kind.is_act_order:
        columns = pool.take(f"{name}:order", owner, [ORDER_DTYPE], (*layout.shape[:-2], layout.shape[-1]))
        entry = entry.then(partial(_in_act_order, columns), layout=unsorted_layout(layout), sorted_layout=layout)
    entry = entry.permuted([order.index(d) for d in range(len(order))])
    return entry.then(lambda vector: vector[0].detach(), shape=()) if kind.is_scalar else entry


def _in_act_order(stored: Stored, weight: BlockTensor) -> BlockTensor:
    order = stored.read()
    with blaming(stored.path):
        check_order(brief(stored.name), order, tuple(weight.shape))
    return Sorted(weight, order).tensor()


def placeholder(name: str) -> Tensor:
    """What is stored under a quantized tensor's own name: that name's bytes.

    A loader that does not know this convention then fails on the shape, rather than initializing the weight at random.
    """
    return torch.tensor(list(name.encode()), dtype=U8, device="cpu")


def placeholder_name(tensor: Tensor) -> str | None:
    is_candidate = type(tensor) is Tensor and tensor.dtype == U8 and tensor.ndim == 1 and len(tensor) < 4096
    return bytes(tensor.tolist()).decode(errors="replace") if is_candidate else None


class Native(Target):
    name = NAME
    keeps_ties = True

    def __init__(self, source: Checkpoint, notes: Notes) -> None:
        super().__init__(source, notes)
        self._kinds: dict[str, _Kind] = {}
        self.extra: dict[str, Any] = {}  # more keys for the header

    def flatten(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if not isinstance(tensor, BlockTensor):
            return {name: tensor}
        if (form := sorted_form(tensor)) is not None:
            parts = self.flatten(name, form.weight)
            self._kinds[name] = _Kind(form.layout._replace(start=0), tensor.dtype, False, is_act_order=True)
            return parts | {f"{name}:order": form.order.contiguous()}
        packed = tensor._packed
        layout = packed.layout._replace(start=0)
        try:
            check_sizes(layout.shape)
        except ValueError as error:
            raise CheckpointError(f"{brief(name)}: {error}; reshape it") from None
        self._kinds[name] = _Kind(layout, tensor.dtype, tensor.ndim == 0)
        rows = packed.permute(layout.packed_last())
        if rows.layout.start or rows.layout.shape[-1] * layout.format.bits % 8:
            rows = rows.clone(rows.layout._replace(start=0))  # the copy has zeros in its padding bits
        parts = {"codes": rows.codes, **rows.parts}
        return {name: placeholder(name)} | {f"{name}:{part}": values for part, values in parts.items()}

    def metadata(self, names: Sequence[str], ties: Mapping[str, str]) -> dict[str, str]:
        layouts: dict[_Kind, int] = {}
        tensors = {name: layouts.setdefault(self._kinds[name], len(layouts)) for name in names if name in self._kinds}
        version = max((kind.version for kind in layouts), default=1)
        header = {"version": version, "layouts": [kind.to_json() for kind in layouts], "tensors": tensors}
        return {KEY: json.dumps(header | {"ties": dict(sorted(ties.items()))} | self.extra, separators=(",", ":"))}

    def settings(self, entries: Mapping[str, Entry]) -> dict[str, Any] | None:
        if not any(entry.layout for entry in entries.values()):
            return None
        return {"quant_method": NAME} | ({"activations": self.source.activations} if self.source.activations else {})


def flatten_all(op: str, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The plain tensors and the metadata for a file that safetensors writes. It refuses tensors that share memory."""
    target, flat, seen = Native(Checkpoint(Path(), NAME, {}), Notes()), {}, set()
    for name, entry in entries_of(op, tensors).items():
        for key, part in target.flatten(name, entry.read()).items():
            if key != name and key in tensors:
                raise ValueError(f"{op}: the name {brief(key)} is needed for a part of {brief(name)}; rename one")
            storage = part.untyped_storage()
            is_shared = storage.data_ptr() in seen or storage.nbytes() > part.nbytes
            flat[key] = part.clone(memory_format=torch.contiguous_format) if is_shared else part.contiguous()
            seen.add(storage.data_ptr())
    return flat, target.metadata(list(flat), {})
