"""Helpers for writing an op in einsum notation."""

import string
from collections.abc import Iterable, Sequence

import numpy as np

from ._infer import Shape

Dims = int | Sequence[int]


def letters(rank: int, whole: Iterable[int] = ()) -> str:
    """A letter per dim, and `_` for those that stay whole. Capitals are left for a rule's own use."""
    if rank > len(string.ascii_lowercase):
        raise ValueError(f"a tensor has {rank} dims; use at most 26")
    kept = set(whole)
    return "".join("_" if dim in kept else string.ascii_lowercase[dim] for dim in range(rank))


def wrap(dims: Dims, rank: int) -> list[int]:
    """Make dims non-negative. As in torch, a 0-d tensor accepts 0 and -1, though it has no dims."""
    listed, bound = [dims] if isinstance(dims, int) else list(dims), max(rank, 1)
    if not all(-bound <= dim < bound for dim in listed):
        raise IndexError(f"dim {dims} is out of range; use {-bound} to {bound - 1}")
    return [dim % rank for dim in listed if rank]


def broadcast(shapes: Sequence[Shape]) -> tuple[list[str], str, Shape]:
    """The letters of each shape and of the result, and the result's shape. Dims that are stretched stay whole."""
    try:
        result = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"shapes {list(shapes)} do not broadcast; make their sizes equal or 1") from None
    return [stretched(shape, result, letters(len(result))) for shape in shapes], letters(len(result)), result


def stretched(shape: Shape, result: Shape, names: str) -> str:
    """The letters of a shape that broadcasts to `result`, whose letters are `names`."""
    if len(shape) > len(result) or any(
        size not in (1, full) for size, full in zip(shape[::-1], result[::-1], strict=False)
    ):
        raise ValueError(f"shape {shape} does not broadcast to {result}; make its sizes equal or 1")
    skipped = len(result) - len(shape)
    return "".join(
        name if size == full else "_" for size, full, name in zip(shape, result[skipped:], names[skipped:], strict=True)
    )
