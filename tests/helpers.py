import io
import math
import re
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch

import blocktensor as bt

ROOT = Path(__file__).parents[1]
FORMATS = list(bt.formats())
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
PARTS = ("codes", "scale", "zero_point", "offset", "outer_scale", "outer_divisor", "outer_offset")

# Formats as a user would define them, with the widths and parts that no built-in one has.
CUSTOM = [
    bt.Format("affine4", "uint4", (64,), torch.float16, "offset"),
    bt.Format("int3", "int3", (24,), torch.bfloat16, "asymmetric"),
    bt.Format("fp5", "e2m2", (8,), torch.float8_e8m0fnu, "rceil"),
    bt.Format("fp7", "e3m3", (16,), torch.float16, "absmax"),
    bt.Format("nvfp8", "e4m3", (16,), torch.float8_e4m3fn, "two_level"),
    bt.Format("curve3", [-2, -0.9, -0.3, 0.1, 0.4, 1, 1.7, 3], (8,), torch.int8, "fit", (32,)),
]
ALL_FORMATS = [*bt.formats().values(), *CUSTOM]


def shared_file(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return path


def raw(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def dense(value):
    return value.dequantize() if isinstance(value, bt.BlockTensor) else value


def assert_same_bits(actual, expected, signed_zeros=True):
    """Any NaN equals any other."""
    actual, expected = dense(actual).detach(), dense(expected).detach()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not signed_zeros:
        actual, expected = actual + 0.0, expected + 0.0
    differs = (raw(actual) != raw(expected)) & ~(actual.isnan() & expected.isnan())
    assert not differs.any(), f"{int(differs.sum())} differ: {actual[differs][:4]} != {expected[differs][:4]}"


def assert_same_parts(actual, expected):
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    assert (actual.block_size, actual.phase) == (expected.block_size, expected.phase), f"{actual} != {expected}"
    for name in PARTS:
        a, b = getattr(actual, name), getattr(expected, name)
        assert (a is None) == (b is None), name
        if a is not None:
            assert a.dtype == b.dtype, name
            assert torch.equal(raw(a), raw(b)), name


def varied(*shape, dtype=torch.float32):
    """Values whose size changes from place to place, so that neighbouring blocks get different scales."""
    drift = torch.linspace(0, 0.21 * math.prod(shape), math.prod(shape)).sin().view(shape)
    return (torch.randn(shape) * torch.exp2(3 * drift + torch.randn(shape) / 2)).to(dtype)


def rebuilt(q, **changes):
    """A tensor made from the public parts of `q`."""
    names = (*PARTS, "format", "shape", "dtype", "block_size", "phase", "outer_block_size", "outer_phase")
    return bt.from_parts(**{name: getattr(q, name) for name in names} | changes)


def relative_error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


def run(*arguments):
    """The command line, in this process. Returns what it printed."""
    from blocktensor_cli import main

    with redirect_stdout(io.StringIO()) as out:
        assert main(list(map(str, arguments))) == 0
    return out.getvalue()


def failure(*arguments):
    """The one line with which a command fails."""
    from blocktensor_cli import main

    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        assert main(list(map(str, arguments))) == 1
    assert out.getvalue() == ""
    assert re.fullmatch(rf"blocktensor {arguments[0]}: .*; .*\n", err.getvalue())
    return err.getvalue()


def assert_same_tensors(actual, expected):
    assert set(actual) == set(expected)
    for name, tensor in expected.items():
        assert (type(actual[name]), actual[name].dtype) == (type(tensor.detach()), tensor.dtype), name
        if isinstance(tensor, bt.BlockTensor):
            assert_same_parts(actual[name], tensor)
        assert_same_bits(actual[name], tensor)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
