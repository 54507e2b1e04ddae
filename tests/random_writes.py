"""Random in-place calls, through random views, for tests that compare them with the same call on another tensor."""

import math

import torch

import blocktensor as bt

from .helpers import varied

VIEWS = (
    "t",
    "t",
    "t",
    "t.mT",
    "t[1:, ..., 5:-3]",
    "t[..., 7:].mT",
    "t[..., ::3]",
    "t[::2, ..., 1::2]",
    "t.view(-1)[5:-40]",
    "t.view(-1, 4)[3:]",
    "t.unflatten(-1, (2, -1))",
    "t.diagonal(1, -2, -1)",
    "t[..., 9]",
    "t[2:3, None]",
)
WRITES = (
    *("copy_", "fill_", "mul_", "index_copy_", "index_fill_", "index_add_", "index_reduce_", "index_put_"),
    *("accumulate", "scatter_", "scatter_reduce_", "put_", "masked_fill_", "masked_scatter_", "mask", "tril_"),
)
# These set elements to the source's values, so a source of the target's format must arrive bit for bit.
COPIES = ("copy_", "index_copy_", "index_put_", "scatter_", "put_", "masked_scatter_", "mask")


def random_target(rng, record):
    """A contiguous tensor with one of several grids, and with zeros in some or all of its blocks."""
    shape = rng.choice([(12, 64), (6, 100), (4, 5, 48)])
    blocks = rng.choice([None, None, None, [rng.choice([1, 4, 32, -1]) for _ in shape]])
    starts = [rng.choice([0, 0, 0, 3]) for _ in shape]
    values = varied(*(size + start for size, start in zip(shape, starts, strict=True)))
    values[: rng.choice([0, 0, 3, 99])] = 0
    q = bt.quantize(values, record, block_size=blocks)
    return q[tuple(slice(start, None) for start in starts)].clone()


def random_write(rng, kind, shape, source):
    """`call(t, read)` for a view of this shape. `source(shape)` makes values, and `read` is applied to them."""
    rank, dim = len(shape), rng.randrange(len(shape))
    size = shape[dim]
    repeats = kind in ("index_add_", "index_reduce_", "accumulate", "scatter_reduce_")

    def positions(size, count):
        return torch.randint(size, (count,)) if repeats else torch.randperm(size)[:count]

    index = positions(size, rng.choice([1, rng.randint(1, size), size]))
    index = index.sort().values if rng.random() < 0.3 else index
    along = [len(index) if d == dim else n for d, n in enumerate(shape)]
    number = rng.choice([0, 0.01, 1.5, -300])
    if kind in ("copy_", "fill_", "mul_", "tril_"):
        values = source(shape)
        return {
            "copy_": lambda t, read: t.copy_(read(values)),
            "fill_": lambda t, read: t.fill_(number),
            "mul_": lambda t, read: t.mul_(number),
            "tril_": lambda t, read: t.tril_(dim) if rank > 1 else t,
        }[kind]
    if kind in ("index_copy_", "index_fill_", "index_add_", "index_reduce_"):
        values = source(along)
        return {
            "index_copy_": lambda t, read: t.index_copy_(dim, index, read(values)),
            "index_fill_": lambda t, read: t.index_fill_(dim, index - size, number),
            "index_add_": lambda t, read: t.index_add_(dim, index, read(values), alpha=0.5),
            "index_reduce_": lambda t, read: t.index_reduce_(dim, index, read(values), "amax", include_self=dim == 0),
        }[kind]
    if kind in ("index_put_", "accumulate"):
        dims = sorted(rng.sample(range(rank), rng.randint(1, rank)))
        total = math.prod(shape[d] for d in dims)
        flat = positions(total, rng.choice([1, min(total, 9), rng.randint(1, total)]))
        points = dict(zip(dims, torch.unravel_index(flat, [shape[d] for d in dims]), strict=True))
        indices = [points.get(d) for d in range(dims[-1] + 1)]
        values = source(torch.ops.aten.index(torch.empty(shape), indices).shape)
        return lambda t, read: torch.ops.aten.index_put_(t, indices, read(values), repeats)
    if kind in ("scatter_", "scatter_reduce_"):
        part = [rng.randint(1, n) for n in shape]
        order = torch.rand([size if d == dim else n for d, n in enumerate(part)]).argsort(dim).narrow(dim, 0, part[dim])
        values, reduction = source(shape), rng.choice(["sum", "mean", "amin"])
        if kind == "scatter_":
            return lambda t, read: t.scatter_(dim, order, read(values))
        return lambda t, read: t.scatter_reduce_(dim, order // 2, read(values), reduction, include_self=dim == 0)
    if kind == "put_":
        flat = positions(math.prod(shape), rng.choice([1, rng.randint(1, math.prod(shape))])) - math.prod(shape)
        values = source(flat.shape)
        return lambda t, read: t.put_(flat, read(values))
    mask = torch.rand([n if kind == "mask" else rng.choice([n, n, 1]) for n in shape]) < rng.choice([0.02, 0.5, 0.99])
    values = source([int(mask.expand(shape).sum())])
    return {
        "masked_fill_": lambda t, read: t.masked_fill_(mask, number),
        "masked_scatter_": lambda t, read: t.masked_scatter_(mask, read(values)),
        "mask": lambda t, read: t.__setitem__(mask, read(values)),
    }[kind]


def random_case(rng, record):
    """A tensor, a description, a write into it or its dense twin, and whether that copies quantized values."""
    q, view, kind = random_target(rng, record), rng.choice(VIEWS), rng.choice(WRITES)
    is_exact, factor = kind in COPIES and rng.random() < 0.4, rng.choice([0.01, 1, 100])

    def source(shape):
        values = varied(*shape) * factor
        return bt.quantize(values, record) if is_exact else values

    call = random_write(rng, kind, list(eval(view, {"t": torch.empty(q.shape)}).shape), source)

    def write(t):
        keeps = isinstance(t, bt.BlockTensor) or not is_exact
        call(eval(view, {"t": t}), lambda values: values if keeps else values.dequantize())
        return t

    write.kind = kind
    return q, f"{view}.{kind}, {'quantized' if is_exact else 'dense'} x {factor}, into {q}", write, is_exact
