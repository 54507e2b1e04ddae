"""Writing a GGUF file: a whole model if there is a config, and otherwise just the tensors."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from ..._formats import E8M0, INTEGER_SCALES, Format, formats
from ..._packed import OUTER_PARTS, Layout
from ..._tensor import BlockTensor
from ..._weights.mixes import FALLBACKS
from ..entries import Entry, in_turn, leaf_of, module_of
from ..errors import CheckpointError, brief, refusal
from ..safetensors.stored import FLOATS, as_bytes
from ..target import Target, describe, first_fitting, float_scales, is_uniform, on_grid, outer_parts
from . import model
from .file_type import file_type
from .header import MAX_ITEMS, MAX_RANK, Metadata
from .loadable import nvfp4_note
from .reader import NAME, outer_name
from .records import DENSE, RECORD_TYPES, RecordType

_Q = gguf.GGMLQuantizationType
_DENSE_TYPES = {dtype: kind for kind, dtype in DENSE.items()}
_LONGEST_NAME = 63
_FORMAT_NAMES = ", ".join(kind.format.name for kind in RECORD_TYPES.values())


def _record_type(layout: Layout) -> RecordType | None:
    fmt = layout.format
    wanted = (fmt._element, fmt._extra_part, torch.float16 if layout.scale_dtype in FLOATS else layout.scale_dtype)
    if fmt._element.kind == "int" and layout.scale_dtype == E8M0:
        wanted = (fmt._element, None, torch.float16)
    for kind in RECORD_TYPES.values():
        if (kind.format._element, kind.format._extra_part, kind.format.scale_dtype) == wanted:
            outer = layout._replace(grid=layout.outer_grid)
            has_records = not layout.has_integer_scales or first_fitting(outer, [(kind.elements,)])
            return kind if has_records and first_fitting(layout, [(kind.block,)]) else None
    return None


def _has_tensor_scale(layout: Layout | None) -> bool:
    """Whether the outer scale is stored as a tensor of its own, as NVFP4's is, and not in the records."""
    return layout is not None and layout.has_outer and not layout.has_integer_scales


def _block_parts(tensor: BlockTensor, kind: RecordType) -> dict[str, Tensor]:
    """The parts that go into the records, on their grids. Scales that are to be float16 are not rounded yet."""
    packed = tensor._packed
    if kind.format.scale_dtype == torch.float16:
        offset = {"offset": on_grid(tensor, "offset", (kind.block,))} if packed.layout.has_offset else {}
        return {"scale": float_scales(tensor, (kind.block,))} | offset
    names = packed.parts if packed.layout.has_integer_scales else ["scale"]
    return {name: on_grid(tensor, name, (kind.elements if name in OUTER_PARTS else kind.block,)) for name in names}


def _outer_scales(tensor: BlockTensor) -> Tensor:
    """The outer scales, with a row for each matrix, or one row if all matrices share them."""
    multiplier, divisor = outer_parts(tensor._packed)
    scales, grid = multiplier / divisor, tensor._layout.outer_grid
    is_per_matrix = tensor.ndim == 3 and grid[0].blocks == grid[0].size
    return scales.reshape(len(scales) if is_per_matrix else 1, -1)


class Gguf(Target):
    name = NAME

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        source = self.source
        # Refuses an unknown architecture or tokenizer before any work is done.
        is_model = source.gguf_metadata is None and source.config is not None
        self._model = model.ToGguf(source, self.notes) if is_model else None

    def _upright(self, entry: Entry) -> Entry:
        return self._model.upright(entry) if self._model else entry

    def objection(self, entry: Entry) -> str | None:
        if entry.sorted_layout is not None:
            return f"it is in act-order, and {NAME} needs the columns of a block side by side"
        entry = self._upright(entry)
        layout = entry.layout
        assert layout is not None
        if (kind := _record_type(layout)) is None:
            return f"it is {describe(layout)}, and {NAME} holds {_FORMAT_NAMES}, in their usual blocks"
        if kind.format.scale_dtype == torch.float16 != layout.scale_dtype:
            parts = _block_parts(entry.read(), kind).values()
            if not all(torch.equal(part.half().float(), part.float()) for part in parts):
                return f"its scales do not fit in float16, as those of {kind.type.name} must"
        is_several = any(axis.blocks > 1 for axis in layout.outer_grid[-2:]) or len(entry.shape) > 2
        if _has_tensor_scale(layout) and is_several and not is_uniform(_outer_scales(entry.read())):
            return f"it has several outer scales in a matrix, and {NAME} holds one"
        return None

    def dense_reason(self, name: str, entry: Entry, is_fresh: bool) -> str | None:
        entry = self._upright(entry)
        assert entry.layout is not None
        if self._model and self._model.leaves_out(name):
            return "it is no part of the language model"
        kind = _record_type(entry.layout)
        if kind and (not entry.shape or entry.shape[-1] % kind.elements or not entry.numel):
            return f"rows of {kind.type.name} must be a multiple of {kind.elements} long"
        if self._model and len(entry.shape) < 2:
            return "llama.cpp takes vectors in float32"
        if self._model and _has_tensor_scale(entry.layout) and self._model.is_embedding(name):
            return "llama.cpp applies no outer scale to an embedding"
        return None

    def fallback(self, entry: Entry) -> tuple[Format, str] | None:
        entry = self._upright(entry)
        assert entry.layout is not None
        kind = _record_type(entry.layout)
        if kind is None or kind.format.name not in FALLBACKS or not entry.shape or not entry.shape[-1] % kind.elements:
            return None
        return formats()[FALLBACKS[kind.format.name]], f"{NAME} needs rows that are a multiple of {kind.elements}"

    @staticmethod
    def stored_bytes(entry: Entry) -> int:
        """Records pack the small scales of K-quants, which take a byte each in memory."""
        kind = _record_type(entry.layout) if entry.layout else None
        return entry.nbytes if kind is None else entry.numel // kind.elements * kind.size

    def own_form(self, layout: Layout) -> Layout:
        return layout._replace(scale_dtype=torch.float16) if layout.scale_dtype in FLOATS else layout

    def keeps(self, scale_name: str, weight: Entry | None) -> bool:
        # llama.cpp stacks the experts, and runs without their input scales.
        is_nvfp4 = weight is not None and _has_tensor_scale(weight.layout) and ".experts." not in scale_name
        return self._model is None or (is_nvfp4 and leaf_of(scale_name) in ("input_scale", "input_global_scale"))

    def write(self, entries: Mapping[str, Entry], path: Path, progress: bool) -> None:
        writer = gguf.GGUFWriter(path, self._model.architecture if self._model else "blocktensor")
        if self._model:
            entries = self._model.translate(self._with_multipliers(entries))
            self._model.add_metadata(writer)
            if any(_has_tensor_scale(each.layout) for each in entries.values()):
                self.notes.add(nvfp4_note(self._model.family, entries))
            writer.add_file_type(file_type(entries, {name: self._type(entry) for name, entry in entries.items()}))
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        elif isinstance(self.source.gguf_metadata, Metadata):
            _copy_metadata(self.source.gguf_metadata, writer)
        else:
            self.notes.add("there is no config, so the file holds tensors but no model that llama.cpp can run")
        if self.source.gguf_metadata is not None:  # types that we read as dense are copied unchanged
            entries = {n: replace(e, read=e.stored.read) if e.stored else e for n, e in entries.items()}
        self._declare(entries, writer)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        # The package would write the tensors with NumPy's `tofile`, which does not report a failure in its last bytes.
        sizes = (declared.nbytes for declared in writer.tensors[0].values())
        with path.open("ab") as file:
            for name, tensor in in_turn(entries, "writing", progress):
                for data in map(as_bytes, self._data(name, tensor)):
                    size = next(sizes)
                    assert data.nbytes == size
                    writer.write_padding(file, file.tell())
                    file.write(data.numpy().data)
                    writer.write_padding(file, size)

    def _with_multipliers(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        result = {}
        for name, entry in entries.items():
            if leaf_of(name) == "input_global_scale":
                self.notes.add(f"{NAME} multiplies by an input scale, so it was inverted", name)
                name, entry = f"{module_of(name)}.input_scale", entry.then(torch.reciprocal)
            result[name] = entry.then(torch.flatten, shape=(entry.numel,)) if leaf_of(name) == "input_scale" else entry
        return result

    def _type(self, entry: Entry) -> Any:
        if entry.layout is not None and (kind := _record_type(entry.layout)):
            return kind.type
        is_raw = entry.stored is not None and self.source.gguf_metadata is not None
        return entry.stored.type if is_raw else _DENSE_TYPES.get(entry.dtype)

    def _declare(self, entries: Mapping[str, Entry], writer: gguf.GGUFWriter) -> None:
        tensors = [(name, entry.shape, self._type(entry), entry) for name, entry in entries.items()]
        for name, shape, kind, entry in tensors:
            has_outer = _has_tensor_scale(entry.layout)
            names = [name, outer_name(name)] if has_outer else [name]
            if kind is None or len(shape) > MAX_RANK or max(len(each.encode()) for each in names) > _LONGEST_NAME:
                raise CheckpointError(
                    f"{NAME} cannot hold {brief(name)}, {entry.kind} of shape {list(shape)}; keep to floats and signed "
                    f"integers, {MAX_RANK} dims, and names of {_LONGEST_NAME} bytes"
                )
            if (has_outer and names[1] in entries) or len(writer.tensors[0]) + len(names) > MAX_ITEMS:
                raise CheckpointError(f"{NAME} has no room for {brief(names[-1])}; rename it, or save fewer tensors")
            block, size = gguf.GGML_QUANT_SIZES[kind]
            writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // block * size, kind)
            if has_outer:
                count = shape[0] if len(shape) == 3 else 1
                writer.add_tensor_info(names[1], (count,), np.dtype(np.float32), 4 * count)

    def _data(self, name: str, tensor: Tensor) -> list[Tensor]:
        if not isinstance(tensor, BlockTensor):
            return [tensor]
        kind = _record_type(tensor._layout)
        assert kind is not None
        parts = _block_parts(tensor, kind)
        if kind.format.scale_dtype == torch.float16:
            return [kind.join({"codes": tensor.codes} | {name: part.half() for name, part in parts.items()})]
        if tensor._layout.has_integer_scales:
            low, high = INTEGER_SCALES[kind.format.scale_dtype]
            for numbers in (each for each in (tensor.scale, tensor.offset) if each is not None):
                if int(numbers.min()) < low or int(numbers.max()) > high:
                    raise refusal(name, NAME, f"it has scales outside {kind.type.name}'s range of {low} to {high}")
            return [kind.join({"codes": tensor.codes} | parts)]
        if int(parts["scale"].max()) >= (0x7F if kind.type == _Q.NVFP4 else 0xFF):
            raise refusal(name, NAME, f"it has scales that are NaN or negative, which {kind.type.name} cannot be")
        records = kind.join({"codes": tensor.codes} | parts)
        if kind.type == _Q.MXFP4:
            return [records]
        if not bool((outer_parts(tensor._packed)[1] == 1).all()):
            self.notes.add(f"{NAME} multiplies by the outer scale, so it was inverted, which can move last bits", name)
        return [
            records,
            _outer_scales(tensor)[:, 0].expand(len(tensor) if tensor.ndim == 3 else 1),
        ]


def _copy_metadata(metadata: Metadata, writer: gguf.GGUFWriter) -> None:
    def as_stored(value: Any) -> Any:
        return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value

    writer.kv_data[0].clear()
    for key, stored in metadata.stored.items():
        if stored.size and not key.startswith(("split.", "general.alignment")):
            value = stored.decode()
            value = list(map(as_stored, value)) if isinstance(value, list) else as_stored(value)
            writer.add_key_value(as_stored(key), value, stored.type, stored.item_type)
