import array
import math
import runpy

import numpy as np
import pytest
import torch

import blocktensor as bt
from blocktensor import distributed as btd

from ..helpers import ALL_FORMATS, ROOT, assert_same_bits, assert_same_parts, rebuilt, shared_file, varied

CASES = ["normal", "edge", "nonfinite", "randbits", "bf16", "ragged", "vector", "padvalue"]


@pytest.fixture(scope="module")
def ttnn():
    return np.load(shared_file("reference/tenstorrent_bfp.npz"))


@pytest.mark.parametrize("name", ["bfp8", "bfp4", "bfp2"])
@pytest.mark.parametrize("case", CASES)
def test_tiles_equal_ttnn(backend, ttnn, case, name):
    x, tiles, pad = (
        ttnn[f"{case}_x"],
        ttnn[f"{case}_{name}_tiles"],
        float(ttnn["padvalue_pad"]) * (case == "padvalue") + 0.0,
    )
    spec = bt.TensorSpec(x.shape, name, layout="tile", pad_value=pad)
    q = bt.from_vector(x.ravel(), spec)
    assert np.array_equal(bt.to_buffer(q, "tile", pad_value=pad), tiles)
    assert_same_bits(bt.from_buffer(tiles, spec), torch.from_numpy(ttnn[f"{case}_{name}_decoded"]))
    assert_same_parts(bt.from_buffer(tiles.tobytes(), spec), q)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", ["normal", "ragged"])
def test_dense_tiles_equal_ttnn(ttnn, case, dtype):
    x, spec = ttnn[f"{case}_x"], bt.TensorSpec(ttnn[f"{case}_x"].shape, getattr(torch, dtype), "tile")
    assert np.array_equal(bt.to_buffer(bt.from_vector(x, spec), "tile"), ttnn[f"{case}_{dtype}_tiles"])
    assert_same_bits(bt.from_buffer(ttnn[f"{case}_{dtype}_tiles"], spec), torch.from_numpy(x).to(spec.dtype))


@pytest.mark.parametrize("layout", ["row_major", "tile"])
@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (3, 0), (2, 33, 40)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8, torch.uint16, torch.int32, torch.int64, "bfp4"])
def test_round_trips(layout, shape, dtype):
    values, spec = [i % 4 for i in range(math.prod(shape))], bt.TensorSpec(shape, dtype, layout)
    data = bt.to_buffer(bt.from_vector(values, spec), layout)
    assert (data.dtype, data.shape) == (torch.uint8, (spec.nbytes,))
    for given in (data, data.tolist(), data.numpy(), bytearray(data.numpy()), memoryview(data.numpy())):
        result = bt.from_buffer(given, spec)
        assert (result.shape, bt.to_vector(result).tolist()) == (shape, values)


@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
def test_row_major_bytes_of_every_format(record):
    x = varied(5, 75)
    q = bt.from_vector(array.array("f", x.flatten().tolist()), bt.TensorSpec((5, 75), record))
    assert_same_parts(q, bt.quantize(x, record))
    assert_same_bits(bt.to_vector(q.t()), q.dequantize().t().flatten())
    for tensor in (q, q[1:, 19:], q.t(), torch.cat([q, bt.quantize(x * 9, record)]), q[0, 0], q[:0]):
        assert_same_parts(bt.from_buffer(bt.to_buffer(tensor), bt.TensorSpec.of(tensor)), tensor)


def test_the_order_of_row_major_bytes():
    q = rebuilt(bt.quantize(torch.tensor([[2688.0, -224, 0]]), "nvfp4"), outer_divisor=2.0)
    assert bytes(bt.to_buffer(q).tolist()).hex(" ") == "97 00 7e 00 00 80 3f 00 00 00 40"


def test_padding_never_changes_prepared_values():
    q, full = bt.quantize(torch.ones(1, 4), "bfp8"), bt.TensorSpec((32, 32), "bfp8", "tile")
    padded = bt.from_buffer(bt.to_buffer(q, "tile", pad_value=-64.0), full).dequantize()
    assert padded[0, [3, 4, 16]].tolist() == [1, -127 / 64, -64]
    assert (padded[1:] == -64).all()
    assert bt.from_vector([1.25], bt.TensorSpec((1,), "bfp8", "tile", pad_value=64)).item() == 1


Q = bt.quantize(varied(32, 64), "bfp8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bt.from_vector([1, 2], bt.TensorSpec((3,), "mxfp4")), "got 2 values.*needs 3"),
        (lambda: bt.from_buffer(bytes(1024), bt.TensorSpec((3, 3), "bfp8", "tile")), "got 1024 bytes.*needs 1088"),
        (lambda: bt.from_vector([300], bt.TensorSpec((1,), torch.uint8)), "cannot hold 300"),
        (lambda: bt.from_vector([0.5], bt.TensorSpec((1,), torch.int32)), "cannot hold 0.5"),
        (lambda: bt.from_vector(["a"], bt.TensorSpec((1,), "q8_0")), "real numbers"),
        (lambda: bt.to_buffer(Q[:, 8:], "tile"), r"phase \(0, 8\).*quantize\(\) again"),
        (lambda: bt.to_buffer(Q.t(), "tile"), r"block size is \(16, 1\)"),
        (lambda: bt.TensorSpec((32, 32), "bfp8", "tile", phase=3), "phase"),
        (lambda: bt.TensorSpec((32, 32), "mxfp4", "tile"), "no tile layout"),
        (lambda: bt.TensorSpec((32, 32), "mxfp4", "tiled"), "unknown layout"),
        (lambda: bt.TensorSpec((32,), torch.float32, block_size=4), "has no blocks"),
        (lambda: btd.ShardMapper(2).map(Q, (4,)), "dim 2 is out of range"),
        (lambda: btd.ShardMapper(0).map(Q, (0,)), "positive sizes"),
        (lambda: btd.Shard2dMapper((0, 1)).map(Q, (4,)), "one per mesh dim"),
        (lambda: btd.ConcatComposer(0).compose([Q], (2,)), "got 1 shards"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("dims", [(0, 1), (-1, 0), (None, 1), (0, None), (1, 1), (None, None)])
def test_2d_mappers_and_composers(fmt, dims):
    q = bt.quantize(varied(5, 150), fmt)
    shards, twins = (btd.Shard2dMapper(dims).map(t, (2, 4)) for t in (q, q.dequantize()))
    for shard, twin in zip(shards, twins, strict=True):
        assert_same_bits(shard.dequantize(), twin)
    assert_same_parts(btd.Concat2dComposer(dims).compose(shards, (2, 4)), q)
    assert_same_bits(btd.Concat2dComposer(dims).compose(twins, (2, 4)), q)


def test_shards_follow_torch_chunk():
    x = torch.arange(10)
    assert [len(shard) for shard in btd.ShardMapper(0).map(x, (2, 4))] == [2, 2, 2, 2, 2, 0, 0, 0]
    assert [shard.tolist() for shard in btd.Shard2dMapper((1, 0)).map(x.view(2, 5), (2, 2))] == [
        [[0, 1, 2]],
        [[5, 6, 7]],
        [[3, 4]],
        [[8, 9]],
    ]
    assert all(torch.equal(shard, x) for shard in btd.ReplicateMapper().map(x, (3,)))


def test_a_mapper_of_ones_own():
    class LastDimOnLastMeshDim(btd.Mapper):
        def dims_for(self, mesh_shape):
            return [None] * (len(mesh_shape) - 1) + [-1]

    assert [shard.shape for shard in LastDimOnLastMeshDim().map(Q, (2, 1, 2))] == [(32, 32)] * 4


def test_the_tile_example():
    example = runpy.run_path(str(ROOT / "examples/tiles.py"))
    assert [len(buffer) for buffer in example["buffers"]] == [2 * 3 * 1088] * 8
    assert_same_parts(example["restored"], example["weight"])
