"""Attention with an online softmax, over dense or quantized keys and values."""

import triton
import triton.language as tl

from .decode import decode_tile, dot, rounded, store_float
from .runs import RUN, decode_runs

_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _start_of(part, batch, group):
    """A tuple with the part's pointer for one head, if it exists. Triton 3.7 cannot return its constants as well."""
    if len(part) == 0:
        return part
    else:
        offset = (batch + part[9]) // part[8] * part[7] + (group + part[12]) // part[11] * part[10]
        return (part[0] + offset,)


@triton.jit
def _tile(
    states,
    batch,
    group,
    start,
    last,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    STATES: tl.constexpr,
    KIND: tl.constexpr,
    TYPE: tl.constexpr,
):
    """N tokens of one KV head. Those from `last` on repeat the one before, and columns past the head's size are 0."""
    tokens, columns = tl.minimum(start + tl.arange(0, N), last - 1).to(tl.int64), tl.arange(0, WIDTH)
    if STATES == "dense":
        pointer, batch_stride, group_stride, token_stride, stride, size = states[0]
        starts = pointer + batch * batch_stride + group * group_stride + tokens * token_stride
        tile = tl.load(starts[:, None] + columns[None, :].to(tl.int64) * stride, (columns < size)[None, :], 0.0)
        return rounded(tile.to(tl.float32), TYPE)
    else:
        data = states[0]
        matrix = (
            (data[0] + batch * data[4] + group * data[5],) + data[1:4],
            _start_of(states[1], batch, group) + states[1][1:7],
            _start_of(states[2], batch, group) + states[2][1:7],
            _start_of(states[3], batch, group) + states[3][1:7],
            _start_of(states[4], batch, group) + states[4][1:7],
            _start_of(states[5], batch, group) + states[5][1:7],
            states[6],
        )
        if STATES == "tiles":
            return rounded(decode_tile(matrix, tokens, tokens >= 0, 0, N, WIDTH, KIND), TYPE)
        else:
            places = tl.arange(0, N * WIDTH // RUN)
            rows = tl.minimum(start + places // (WIDTH // RUN), last - 1).to(tl.int64)
            runs = tl.minimum(places % (WIDTH // RUN), data[3] // RUN - 1)
            tile = tl.reshape(decode_runs(matrix, rows, runs, KIND, TYPE), (N, WIDTH))
            return tile if STATES == "runs" else tl.where((columns < data[3])[None, :], tile, tl.zeros_like(tile))


@triton.jit
def _tanh(x):
    """From exp, which the interpreter has too. Near zero, the difference would cancel, so a series stands in."""
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 1 / 16, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit(do_not_specialize=["length", "total", "splits", "span", "diagonal", "window"])
def attend(
    query,
    keys,
    values,
    out,
    log_sum,
    mask,
    sinks,
    groups,
    per_group,
    length,
    total,
    splits,
    span,
    scale,
    softcap,
    diagonal,
    window,
    sizes,
    KEYS: tl.constexpr,
    KEY_KIND: tl.constexpr,
    VALUES: tl.constexpr,
    VALUE_KIND: tl.constexpr,
    TYPE: tl.constexpr,
    OUT_TYPE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
):
    """M queries of one KV head against one span of its keys, N at a time.

    The queries of all heads in the group are the rows of one matrix, position by position, so that the keys are read
    once. `out` and `log_sum` have a leading dim for the spans.
    """
    tile, down = tl.program_id(0), tl.cdiv(length * per_group, M)
    top, split, pair = (down - 1 - tile % down) * M, tile // down % splits, (tile // down // splits).to(tl.int64)
    batch, group, rows = pair // groups, pair % groups, top + tl.arange(0, M)
    has_row, rows = rows < length * per_group, tl.minimum(rows, length * per_group - 1)
    places, heads = rows // per_group, group * per_group + rows % per_group
    depth, columns = tl.arange(0, D).to(tl.int64), tl.arange(0, E).to(tl.int64)
    starts = query[0] + batch * query[1] + heads * query[2] + places.to(tl.int64) * query[3]
    queries = tl.load(starts[:, None] + depth[None, :] * query[4], (depth < sizes[0])[None, :], 0.0)
    queries = rounded(queries.to(tl.float32), TYPE)

    first = tl.maximum(split * span, tl.maximum(top // per_group + diagonal - window + 1, 0))
    last = tl.minimum(tl.minimum(split * span + span, total), (top + M - 1) // per_group + diagonal + 1)
    largest, weight = tl.full((M,), _LOWEST, tl.float32), tl.zeros((M,), tl.float32)
    mixed = tl.zeros((M, E), tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + heads), float("-inf"))
        largest = tl.maximum(largest, sink)
        weight = tl.exp(sink - largest)
    for start in range(first, last, N):
        wanted = start + tl.arange(0, N)
        tokens = tl.minimum(wanted, last - 1).to(tl.int64)
        tile_of_keys = _tile(keys, batch, group, start, last, N, D, KEYS, KEY_KIND, TYPE)
        scores = dot(queries, tl.trans(tile_of_keys), tl.zeros((M, N), tl.float32)) * scale
        if softcap is not None:
            scores = _tanh(scores / softcap) * softcap
        behind = places[:, None] + diagonal - wanted[None, :]
        is_seen = (wanted < last)[None, :] & (behind >= 0) & (behind < window)
        if mask is not None:
            flags = mask[0] + batch * mask[1] + heads * mask[2] + places.to(tl.int64) * mask[3]
            entries = tl.load(flags[:, None] + tokens[None, :] * mask[4])
            if entries.dtype.is_int():
                is_seen &= entries != 0
            else:
                scores += entries.to(tl.float32)
        scores = tl.where(is_seen, scores, float("-inf"))
        highest = tl.maximum(largest, tl.max(scores, 1))
        decay, shares = tl.exp(largest - highest), tl.exp(scores - highest[:, None])
        largest, weight = highest, weight * decay + tl.sum(shares, 1)
        tile_of_values = _tile(values, batch, group, start, last, N, E, VALUES, VALUE_KIND, TYPE)
        mixed = dot(rounded(shares, TYPE), tile_of_values, mixed * decay[:, None])

    targets = out[0] + split.to(tl.int64) * out[1] + batch * out[2] + heads * out[3] + places.to(tl.int64) * out[4]
    mixed /= tl.where(weight == 0, 1.0, weight)[:, None]
    has_result = has_row[:, None] & (columns < sizes[1])[None, :]
    store_float(targets[:, None] + columns[None, :] * out[5], mixed, has_result, OUT_TYPE)
    if log_sum is not None:
        sums = log_sum[0] + split.to(tl.int64) * log_sum[1] + (batch * groups * per_group + heads) * length + places
        tl.store(sums, largest + tl.log(weight), has_row)


@triton.jit(do_not_specialize=["splits", "length"])
def merge(
    parts, sums, out, log_sum, splits, heads, length, size, TYPE: tl.constexpr, SPLITS: tl.constexpr, E: tl.constexpr
):
    """One query's result, from those of the spans, each weighted by its share of the softmax's denominator."""
    row, count = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    spans, columns = tl.arange(0, SPLITS), tl.arange(0, E)
    logs = tl.load(sums + spans * count + row, spans < splits, float("-inf"))
    largest = tl.maximum(tl.max(logs, 0), _LOWEST)
    shares = tl.exp(logs - largest)
    weight = tl.sum(shares, 0)
    inside = (spans < splits)[:, None] & (columns < size)[None, :]
    results = tl.load(parts + (spans * count + row)[:, None] * size + columns[None, :], inside, 0.0)
    mixed = tl.sum(results * shares[:, None], 0) / tl.where(weight == 0, 1.0, weight)
    target = out[0] + row // length // heads * out[1] + row // length % heads * out[2] + row % length * out[3]
    store_float(target + columns.to(tl.int64) * out[4], mixed, columns < size, TYPE)
    if log_sum is not None:
        tl.store(log_sum + row, largest + tl.log(weight))
