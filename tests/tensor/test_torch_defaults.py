"""No result depends on torch's default dtype or default device."""

import ast
import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

import blocktensor as bt
from blocktensor import distributed as btd

from ..helpers import ALL_FORMATS, ROOT, assert_same_bits, assert_same_parts, rebuilt, varied
from ..random_writes import random_case
from ..settings import DEFAULTS

pytestmark = pytest.mark.filterwarnings("ignore::blocktensor.GridWarning", "ignore:index_reduce")

FACTORIES = {
    *("arange", "as_tensor", "empty", "empty_permuted", "empty_strided", "eye", "full", "linspace", "ones", "rand"),
    *("randint", "randn", "randperm", "scalar_tensor", "tensor", "zeros"),
}


def test_every_factory_call_names_its_dtype_and_device():
    vague = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in sorted((ROOT / "src").rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("torch.") in FACTORIES
        if isinstance(node.func, ast.Attribute)
        and not {"dtype", "device"} <= {keyword.arg for keyword in node.keywords}
    ]
    assert not vague


def through_a_buffer(q, layout):
    spec = bt.TensorSpec(q.shape, q.format, layout=layout, pad_value=1.5)
    t = bt.from_vector(q.flatten().tolist(), spec)
    return bt.from_buffer(bt.to_buffer(t, layout=layout, pad_value=1.5), spec), bt.to_vector(t)


CALLS = {
    "quantize": lambda q, x: bt.quantize(x, q.format),
    "search": lambda q, x: bt.quantize(x, q.format, scale_rule="search", importance=x[0].abs()),
    "quantize into": lambda q, x: bt.quantize(x[:, 3:], q.format, out=q.clone()[:, 3:]),
    "resize": lambda q, x: torch.add(x, 1, out=q[:0].clone()),
    "dequantize": lambda q, x: q.dequantize(),
    "parts": lambda q, x: rebuilt(q[:, 3:]),
    "copies": lambda q, x: (pickle.loads(pickle.dumps(q)), copy.deepcopy(q), torch.empty_like(q)),
    "products": lambda q, x: (q.t() @ q, F.linear(x, q), x.t() @ q, F.linear(bt.quantize(x, "q8_0"), q)),
    "pad": lambda q, x: (F.pad(q, (3, 5, 0, 1)), F.pad(q, (2, 2), "circular")),
    "moves": lambda q, x: (q.roll(5), q.rot90(), torch.cat([q[:, 5:], q], 1), q[:, ::3].clone()),
    "reductions": lambda q, x: (q.sum(), q.var(1), q.argmax(), q.norm()),
    "row-major buffer": lambda q, x: through_a_buffer(q, "row_major"),
    "tile buffer": lambda q, x: through_a_buffer(bt.quantize(x, "bfp8"), "tile"),
    "dense tile buffer": lambda q, x: bt.to_buffer(x, layout="tile", pad_value=1.001),
    "shards": lambda q, x: btd.ConcatComposer(1).compose(btd.ShardMapper(1).map(q, (3,)), (3,)),
}


def assert_same(actual, expected):
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, bt.BlockTensor):
        assert_same_parts(actual, expected)
    else:
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.covering(name=["cpu"])
def test_calls(call, name):
    for record in ALL_FORMATS:
        x = varied(6, 100)
        q = bt.quantize(x, record)
        with bt.backend(name):
            expected = CALLS[call](q, x)
            for setting in DEFAULTS.values():
                with setting():
                    actual = CALLS[call](q, x)
                assert_same(actual, expected)


@pytest.mark.parametrize("setting", DEFAULTS)
@pytest.mark.covering(setting=["meta"])
def test_writes(setting):
    for seed in range(150):
        q, _, write, _ = random_case(random.Random(seed), ALL_FORMATS[seed % len(ALL_FORMATS)])
        expected = write(q.clone())
        with DEFAULTS[setting]():
            write(q)
        assert_same_parts(q, expected)
