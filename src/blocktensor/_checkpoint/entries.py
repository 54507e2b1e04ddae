"""The in-memory form of a checkpoint, which every reader returns and every writer takes.

Its tensors are `Entry`s: they are described by the headers, and read only on demand.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._formats import dtype_name
from .._packed import Layout
from .._tensor import BlockTensor
from .._tensor.act_order import ORDER_DTYPE, ActOrderTensor, relabel_any, sorted_form
from .._tensor.core import LOGICAL_DTYPES, wrap
from .files.mapping import is_mapped
from .files.progress import Bar
from .files.side_files import SideFiles

# The scales of activations and of the KV cache, by the last component of a tensor's name.
INPUT_SCALES = ("input_scale", "activation_scale", "input_global_scale", "input_zero_point")
CACHE_SCALES = ("k_scale", "v_scale", "q_scale")
CACHE_ZERO_POINTS = ("k_zero_point", "v_zero_point", "q_zero_point")
_NUMBER = re.compile(r"(?<=\.)\d+")


@dataclass(frozen=True, eq=False, slots=True)
class Entry:
    """One tensor. Two names with the same entry are tied."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout | None  # None if it is dense
    read: Callable[[], Any]
    stored: Any = None  # the GGUF tensor, for a type that is read as dense
    # How an act-order weight is stored. Its `layout` has a scale for each element, as its tensor reports.
    sorted_layout: Layout | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Entry":
        layout = tensor._layout if isinstance(tensor, BlockTensor) else None
        form = sorted_form(tensor)
        sorted_layout = None if form is None else form.layout
        return cls(tuple(tensor.shape), tensor.dtype, layout, lambda: tensor.detach().cpu(), None, sorted_layout)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.stored is not None:
            return self.stored.nbytes
        if (layout := self.sorted_layout) is not None:
            return layout.nbytes + math.prod(self.shape[:-2]) * self.shape[layout.dim] * ORDER_DTYPE.itemsize
        return self.numel * self.dtype.itemsize if self.layout is None else self.layout.nbytes

    @property
    def kind(self) -> str:
        return dtype_name(self.dtype) if self.layout is None else self.layout.format.name

    def then(self, step: Callable[[Any], Any], **changes: Any) -> "Entry":
        """A new entry that applies `step` to this one's tensor when it is read. `changes` updates the description."""
        kept = {"stored": None, "sorted_layout": None if "layout" in changes else self.sorted_layout}
        return replace(self, **{"read": lambda: step(self.read()), **kept, **changes})

    def dense(self, dtype: torch.dtype | None = None) -> "Entry":
        dtype = dtype or self.dtype
        if self.layout is not None:
            return self.then(lambda tensor: tensor.dequantize(dtype), layout=None, dtype=dtype)
        return self if dtype == self.dtype else self.then(lambda tensor: tensor.to(dtype), dtype=dtype)

    def relabelled(self, dtype: torch.dtype) -> "Entry":
        """This entry with another logical dtype. Dense floats are cast, and codes stay as they are."""
        if self.layout is None:
            return self.dense(dtype) if self.dtype in LOGICAL_DTYPES else self
        return self if dtype == self.dtype else self.then(lambda q: relabel_any(q, dtype), dtype=dtype)

    def permuted(self, order: Sequence[int]) -> "Entry":
        """Permute the dims of a quantized entry, without repacking its codes."""
        assert self.layout is not None
        if list(order) == sorted(order):
            return self
        layout = self.layout.permute(order)
        if self.sorted_layout is not None:
            both = {"layout": layout, "sorted_layout": self.sorted_layout.permute(order)}
            return self.then(lambda q: q.permute(order).detach(), shape=layout.shape, **both)
        return self.then(lambda q: wrap(q._packed.permute(order), q.dtype), shape=layout.shape, layout=layout)


def entries_of(op: str, tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    """Entries for a caller's tensors. Names of the same data share one."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"{op}: got a {type(tensors).__name__}; pass a mapping of names to tensors, as state_dict() is")
    known: dict[Hashable, Entry] = {}
    entries = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name!r} holds a {type(tensor).__name__}; pass tensors under string names")
        if isinstance(tensor, ActOrderTensor):
            place: Hashable = (id(tensor._sorted._holder), id(tensor._order), tensor._geometry)
        elif isinstance(tensor, BlockTensor):
            place = (id(tensor._holder), tensor._geometry)
        elif _torch.is_wrapper(tensor) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError(
                f"{op}: {name!r} is neither a plain dense tensor nor a BlockTensor; convert it, "
                "for example with full_tensor() or from_torchao()"
            )
        else:
            place = (tensor.data_ptr() or name, tensor.stride(), tensor.is_neg(), tensor.is_conj())
        if tensor.is_meta:
            raise ValueError(f"{op}: {name!r} is on the meta device and has no values; load them first")
        if not isinstance(tensor, BlockTensor) and not has_memory(tensor):
            raise ValueError(f"{op}: the storage of {name!r} has been freed, so it has no values; gather them first")
        entries[name] = known.setdefault((place, tensor.shape, tensor.dtype, tensor.device), Entry.of(tensor))
    return entries


def has_memory(tensor: Tensor) -> bool:
    """Whether every element lies in real memory. FSDP, for one, frees the storage of tensors that keep their shape."""
    if _torch.is_wrapper(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return False
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    end = (tensor.storage_offset() + steps + 1) * tensor.element_size()
    return not tensor.numel() or (tensor.data_ptr() != 0 and end <= tensor.untyped_storage().nbytes())


def untied(entries: Mapping[str, Entry]) -> tuple[dict[str, Entry], dict[str, str]]:
    """Split off tied names. Returns each entry under one name, and a map from its other names to that one.

    If `lm_head` is tied to the embedding, the embedding's name is kept.
    """
    owners: dict[Entry, str] = {}
    for name in sorted(entries, key=lambda name: "lm_head" in name):
        owners.setdefault(entries[name], name)
    ties = {name: owners[entry] for name, entry in entries.items() if owners[entry] != name}
    return {name: entry for name, entry in entries.items() if name not in ties}, ties


def in_turn(entries: Mapping[str, Entry], label: str, progress: bool) -> Iterator[tuple[str, Tensor]]:
    """Read the tensors one by one."""
    total = sum(entry.nbytes for entry in entries.values())
    with Bar(desc=label, total=total, unit="B", unit_scale=True, disable=not progress) as bar:
        for name, entry in entries.items():
            yield name, entry.read()
            bar.update(entry.nbytes)


def natural_order(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """By name, with layer 2 before layer 10."""
    return dict(sorted(entries.items(), key=lambda item: (_NUMBER.sub(lambda n: n[0].zfill(8), item[0]), item[0])))


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


def is_activation_scale(name: str) -> bool:
    is_of_stacked_experts = name.endswith("_proj_activation_scale")
    return is_of_stacked_experts or leaf_of(name) in (*INPUT_SCALES, *CACHE_SCALES, *CACHE_ZERO_POINTS)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    convention: str
    entries: dict[str, Entry]
    config: dict[str, Any] | None = None  # config.json, without the keys that describe the convention
    side_files: SideFiles = field(default_factory=dict)  # the tokenizer and the like, by name
    files: tuple[Path, ...] = ()  # those that hold the tensors
    gguf_metadata: Mapping[str, Any] | None = None  # set while names and row order are still GGUF's
    ranks: tuple[Mapping[str, Entry], ...] = ()  # each rank's own tensors, if it was written by `shard`
    inputs: tuple[Path, ...] = ()  # all the files that it is read from, which no output may replace
    activations: object = None  # how its layers quantize their inputs, as our convention's config records that

    @property
    def is_quantized(self) -> bool:
        return any(entry.layout or entry.stored for entry in self.entries.values())

    def with_dtype(self, dtype: torch.dtype) -> "Checkpoint":
        """The model in another dtype. Codes and all scales stay as they are."""
        twins: dict[Entry, Entry] = {}
        entries = {
            name: entry if is_activation_scale(name) else twins.setdefault(entry, entry.relabelled(dtype))
            for name, entry in self.entries.items()
        }
        names = [key for key in ("dtype", "torch_dtype") if key in (self.config or {})] or ["dtype"]
        config = self.config and self.config | dict.fromkeys(names, dtype_name(dtype))
        return replace(self, entries=entries, config=config)


def _buffers(tensor: Tensor) -> list[Tensor]:
    if isinstance(tensor, ActOrderTensor):
        return [*_buffers(tensor._sorted), tensor._order]
    return tensor._holder.packed.tensors() if isinstance(tensor, BlockTensor) else [tensor]


class LazyTensors(Mapping[str, Tensor]):
    """The tensors of a checkpoint by name. Each is read when it is asked for.

    A tensor that lies wholly in the file's mapping costs no memory, so it is kept, and later lookups are aliases of it.
    Any other is converted anew for each lookup, so that going through a large checkpoint holds one tensor at a time.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._kept: dict[Entry, Tensor] = {}

    def _as_edited(self) -> Checkpoint:
        """The checkpoint with whatever has been written to the kept tensors."""
        edited = {entry: Entry.of(tensor) for entry, tensor in self._kept.items()}
        entries = {name: edited.get(entry, entry) for name, entry in self._checkpoint.entries.items()}
        return replace(self._checkpoint, entries=entries)

    @property
    def convention(self) -> str:
        return self._checkpoint.convention

    @property
    def config(self) -> dict[str, Any] | None:
        """The contents of config.json without its quantization settings, or None."""
        return self._checkpoint.config

    def __getitem__(self, name: str) -> Tensor:
        entry = self._checkpoint.entries[name]
        if entry not in self._kept:
            with torch.inference_mode(False):  # a later lookup may come from outside it
                tensor = entry.read()
            if not all(map(is_mapped, _buffers(tensor))):
                return tensor
            self._kept.setdefault(entry, tensor)
        return self._kept[entry].detach()

    def __contains__(self, name: object) -> bool:
        return name in self._checkpoint.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._checkpoint.entries)

    def __len__(self) -> int:
        return len(self._checkpoint.entries)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {str(self._checkpoint.path)!r}, in the {self.convention} convention>"
