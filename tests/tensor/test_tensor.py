"""Making a BlockTensor, looking at it, and getting its values out."""

import re

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import blocktensor as bt
from blocktensor import distributed as btd
from blocktensor._tensor import printing

from ..helpers import assert_same_bits, assert_same_parts, raw, rebuilt, varied


def fields(q):
    """What `repr` shows after the values, on one line."""
    return " ".join(repr(q).partition("format=")[2].split())


def assert_prints_as_dense(q):
    class BlockTensor(torch.Tensor):
        """torch indents by the length of the class's name."""

    ours, dense = repr(q), repr(q.dequantize().as_subclass(BlockTensor))
    assert ours.partition("format=")[0].rstrip(", \n") == re.split(r",\s+(?:size|dtype)=|\)$", dense)[0]


@pytest.fixture
def print_options():
    yield torch.set_printoptions
    torch.set_printoptions(profile="default")


def test_repr():
    assert repr(bt.quantize(torch.tensor([[1.0, -2.1], [0.4, 6.0]]), "mxfp4")) == (
        "BlockTensor([[ 1.0000, -2.0000],\n"
        "             [ 0.5000,  6.0000]], format=mxfp4, shape=(2, 2), dtype=float32,\n"
        "            block_size=(1, 32), nbytes=4)"
    )
    q = bt.quantize(torch.ones(4, 64, dtype=torch.bfloat16), "mxfp4")
    assert repr(q) == f"{q}" == str(q)
    assert fields(q) == "mxfp4, shape=(4, 64), dtype=bfloat16, block_size=(1, 32), nbytes=136)"
    assert "shape=(48, 4), dtype=bfloat16, block_size=(32, 1), phase=(16, 0), nbytes=104" in fields(q[:, 16:].t())
    assert f"{q[0, 0]:.1f}" == "1.0"
    fused = torch.cat([bt.quantize(torch.full((2, 16), value), "nvfp4") for value in (1.0, 3.0)])
    assert "outer_block_size=(2, 16)" in fields(fused)
    assert "outer" not in fields(fused[:2])


def test_repr_shows_the_values_as_torch_does(fmt):
    q = bt.quantize(varied(20, 300), fmt)
    views = [q, q[:2, 5:40], q[3:, 17:].t(), q[:, ::3], q.view(2, 10, 3, 100), q.flatten(), q[0].expand(9, -1)]
    fused = torch.cat([q, bt.quantize(3 * varied(20, 70), fmt)], 1)
    for tensor in (*views, q[2, 5], q[:0], q.t().contiguous(), q.bfloat16(), q.double(), fused):
        assert_prints_as_dense(tensor)


@pytest.mark.parametrize(
    "options",
    [{"precision": 1}, {"edgeitems": 0}, {"edgeitems": 5}, {"threshold": 10}, {"linewidth": 40}, {"sci_mode": True}],
    ids=str,
)
def test_repr_follows_the_print_options(options, print_options):
    q = bt.quantize(torch.randn(9, 120), "nvfp4")
    print_options(**options)
    for tensor in (q, q[0], q[:7, :6], q[0, 0]):
        assert_prints_as_dense(tensor)
    print_options(profile="full")
    assert "..." not in repr(q)


def test_repr_decodes_only_what_it_shows(monkeypatch):
    counts, decode = [], printing.decode
    monkeypatch.setattr(printing, "decode", lambda packed, codes: counts.append(codes.numel()) or decode(packed, codes))
    q = bt.quantize(torch.ones(64, 4096), "mxfp4")
    huge = q[:, ::3].expand(1 << 40, -1, -1)  # no copy of this would fit in memory
    assert repr(q).count("1.") == 6**2
    assert repr(huge).count("1.") == 6**3
    assert counts == [7**2, 7**3]


def test_repr_of_tensors_without_values():
    q = bt.quantize(torch.ones(4, 64), "mxfp4")
    assert repr(q[:0]).startswith("BlockTensor([], format=mxfp4, shape=(0, 64),")
    assert repr(q.to("meta")).startswith("BlockTensor(..., format=mxfp4, shape=(4, 64),")
    assert fields(q.to("meta")).endswith("device='meta')")
    expected = repr(q)
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(q)
        assert repr(fake).startswith("BlockTensor(..., format=mxfp4, shape=(4, 64),")
        assert repr(q) == expected
    assert fields(fake) == fields(q)


def test_repr_of_parameters_and_tensors_with_gradients():
    q = bt.quantize(torch.ones(2, 4), "mxfp4")
    assert repr(torch.nn.Parameter(q, requires_grad=False)) == f"Parameter containing:\n{q!r}"
    assert fields(torch.nn.Parameter(q)).endswith("requires_grad=True)")
    assert fields(torch.nn.Parameter(q).t()).endswith("grad_fn=<TBackward0>)")


def test_repr_while_tracing_leaves_no_trace(capsys):
    q, x, seen = bt.quantize(torch.randn(4, 32), "mxfp4"), torch.ones(32), []

    def show(x):
        seen.append(repr(q))
        return x.sum()

    assert [node.op for node in make_fx(show)(x).graph.nodes] == ["placeholder", "call_function", "output"]
    torch.func.grad(show)(x)
    with torch.device("meta"), torch.inference_mode():
        show(x)
    assert seen == [repr(q)] * 3

    @torch.compile(backend="eager")
    def compiled(q, x):
        print(q[1:])
        return q @ x

    assert torch.equal(compiled(q, x), q @ x)
    assert capsys.readouterr().out == f"{q[1:]!r}\n"


def show_shard(mesh):
    q = bt.quantize(torch.randn(4, 96), "mxfp4")
    sharded = btd.distribute(q, mesh, btd.ShardMapper(dim=1))
    if mesh.get_local_rank() == 0:  # printing is no collective
        assert repr(q[:, :48]) in repr(sharded)


@pytest.mark.xdist_group("ranks")
def test_repr_inside_a_dtensor(ranks):
    ranks.run(show_shard, "2")


def test_slices_and_transposes_copy_nothing(fmt):
    q = bt.quantize(varied(6, 2000), fmt)
    view = q[1:, 721:1440]
    assert view.phase[1] == 721 % q.block_size[1]
    for alias in (view, view.t()):
        assert alias._packed.codes.untyped_storage() is q.codes.untyped_storage()
        # Not through `scale`, which has to separate q2_k's scales from the offsets that share their bytes.
        assert all(
            part.untyped_storage() is q._packed.parts[name].untyped_storage()
            for name, part in alias._packed.parts.items()
        )
    assert_same_bits(view.t(), q.dequantize()[1:, 721:1440].t())


def test_parts_round_trip(fmt):
    q = bt.quantize(varied(5, 150), fmt)
    assert rebuilt(q).codes.data_ptr() == q.codes.data_ptr()
    for view in (q, q[:, 3:-2], q[1:, 17:].t(), q[2, 5], q[:0], q[:, ::2]):
        assert_same_bits(rebuilt(view), view)
        assert_same_parts(rebuilt(view), view)


def test_from_parts_takes_bytes_as_files_have_them():
    q = bt.quantize(varied(4, 64), "nvfp4")
    loaded = bt.from_parts(q.codes.flatten(), raw(q.scale), "nvfp4", shape=(4, 64), outer_scale=q.outer_scale.item())
    assert_same_parts(loaded, q)
    fp8 = bt.quantize(varied(4, 64), "fp8")
    narrow = bt.from_parts(fp8.codes.view(torch.float8_e4m3fn), fp8.scale.bfloat16(), "fp8", shape=(4, 64))
    assert_same_bits(narrow, fp8.codes.view(torch.float8_e4m3fn).float() * fp8.scale.bfloat16().float())


def test_a_divisor_stays_a_divisor(backend):
    q = bt.quantize(varied(16, 64), "nvfp4")
    elements = rebuilt(q, scale=torch.ones(16, 4).to(torch.float8_e4m3fn), outer_scale=None).dequantize()
    divided = rebuilt(q, outer_scale=None, outer_divisor=torch.tensor([37.3]))
    assert_same_bits(divided, elements * (q.scale.float() / torch.tensor(37.3)).repeat_interleave(16, 1))


def test_to_only_relabels():
    q = bt.quantize(varied(4, 64), "nvfp4")
    half = q.to(torch.bfloat16)
    assert half.dtype == torch.bfloat16
    assert_same_parts(half, q)
    assert_same_bits(half, q.dequantize().bfloat16())
    assert_same_bits(half.dequantize(torch.float32), q)
    assert torch.equal(q.to(torch.int32), q.dequantize().int())


def test_quantize_out(backend, fmt):
    x, out = varied(5, 150), bt.quantize(torch.zeros(5, 150), fmt)
    view, address = out[1:, 3:], out.codes.data_ptr()
    view.dequantize()
    assert bt.quantize(x, fmt, out=out) is out
    assert out.codes.data_ptr() == address
    assert_same_parts(out, bt.quantize(x, fmt))
    assert_same_bits(view, out.dequantize()[1:, 3:])
    assert_same_parts(
        bt.quantize(x, fmt, block_size=8, out=bt.quantize(torch.empty(0), fmt)), bt.quantize(x, fmt, block_size=8)
    )


def test_dequantize_out(backend):
    q = bt.quantize(varied(5, 150), "nvfp4")
    for out in (torch.empty(5, 150), torch.empty(150, 5).t(), torch.empty(5, 300, dtype=torch.float16)[:, ::2]):
        address = out.data_ptr()
        assert q.dequantize(out=out) is out
        assert out.data_ptr() == address
        assert_same_bits(out, q.dequantize(out.dtype))
    assert_same_bits(q.dequantize(out=torch.empty(0)), q)


def test_quantize_again_returns_to_a_regular_grid():
    q = bt.quantize(varied(4, 100), "mxfp4")[:, 7:]
    assert_same_parts(bt.quantize(q, "q8_0"), bt.quantize(q.dequantize(), "q8_0"))


def test_to_python_and_numpy():
    q = bt.quantize(varied(3, 40), "int4")
    assert q.tolist() == q.dequantize().tolist()
    assert np.array_equal(q.numpy(), q.dequantize().numpy())
    assert np.array_equal(np.asarray(q), q.numpy())
    assert q[1, 2].item() == float(q[1, 2]) == q.tolist()[1][2]


X, Q = torch.ones(4, 64), bt.quantize(torch.ones(4, 64), "mxfp4")
BAD_CALLS = [
    (lambda: bt.quantize(X, "fp3"), ValueError, "unknown format 'fp3'; use one of mxfp8_e4m3, .*q4_0"),
    (lambda: bt.quantize(X, 4), TypeError, "format is 4"),
    (lambda: bt.quantize(X.int(), "mxfp4"), TypeError, r"torch.int32.*\.float\(\)"),
    (lambda: bt.quantize([1.0], "mxfp4"), TypeError, "got a list"),
    (lambda: bt.quantize(X.to_sparse(), "mxfp4"), TypeError, "sparse"),
    (lambda: bt.quantize(X, "mxfp4", block_size=0), ValueError, "block_size is 0; use positive sizes"),
    (lambda: bt.quantize(X, "mxfp4", block_size=(1, -2)), ValueError, "use positive sizes"),
    (lambda: bt.quantize(X, "mxfp4", block_size=2**70), ValueError, "block_size"),
    (lambda: bt.quantize(X, "mxfp4", block_size=1.5), TypeError, "block_size is 1.5"),
    (lambda: bt.quantize(X, "mxfp4", block_size=(1, 1, 32)), ValueError, "more entries than"),
    (lambda: bt.quantize(X, "mxfp4", scale_rule="up"), ValueError, "use one of floor, ceil, rceil, even"),
    (lambda: bt.quantize(X, "nvfp4", scale_rule="floor"), ValueError, "nvfp4 has no scale rule 'floor'"),
    (lambda: bt.quantize(X, "mxfp4", out=X), TypeError, "out is a Tensor"),
    (lambda: bt.quantize(X, "q4_0", out=Q), TypeError, "out is mxfp4"),
    (lambda: bt.quantize(X, "mxfp4", block_size=16, out=Q), ValueError, "out has"),
    (lambda: bt.quantize(X.clone().requires_grad_(), "mxfp4", out=Q), RuntimeError, "requires grad"),
    (lambda: Q.dequantize(torch.int8), TypeError, "torch.int8"),
    (lambda: Q.dequantize(out=Q), TypeError, "pass a dense tensor"),
    (lambda: Q.dequantize(torch.float16, out=X), TypeError, "out has torch.float32"),
    (lambda: Q.dequantize(out=X[:1].expand(4, 64)), RuntimeError, "single memory location"),
    (lambda: rebuilt(Q, codes=Q.codes[:, 1:]), ValueError, r"codes has shape \(4, 31\).*needs \(4, 32\)"),
    (lambda: rebuilt(Q, scale=Q.scale.t()), ValueError, r"scale has shape \(2, 4\)"),
    (lambda: rebuilt(Q, scale=torch.ones(4, 2)), TypeError, "scale has dtype torch.float32"),
    (lambda: rebuilt(Q, codes=Q.codes.int()), TypeError, "codes has dtype torch.int32"),
    (lambda: rebuilt(Q, codes=b""), TypeError, "codes is a bytes"),
    (lambda: rebuilt(Q, phase=(0, 32)), ValueError, "phase"),
    (lambda: rebuilt(Q, shape=(4, -64)), ValueError, "negative"),
    (lambda: rebuilt(Q, outer_scale=X), ValueError, "mxfp4 has no outer_scale"),
    (lambda: rebuilt(bt.quantize(X, "int4"), zero_point=None), ValueError, "int4 needs zero_point"),
    (lambda: Q.view(torch.int32), TypeError, "use .codes"),
    (lambda: torch.view_as_complex(Q.view(4, 32, 2)), TypeError, "dequantize"),
    (lambda: torch.empty(0).set_(Q), TypeError, "dequantize"),
    (lambda: Q.apply_(abs), TypeError, "dequantize"),
    (lambda: torch.from_dlpack(Q), BufferError, "dequantize"),
    (lambda: bt.BlockTensor(X), TypeError, "use blocktensor.quantize"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[row[2] for row in BAD_CALLS])
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
