"""Runs torch's own op database with quantized inputs against the dequantized ones.

`python -m tests.op_db` takes every sample of every op, on both sides of the size thresholds, and prints
the ops that do not pass.
"""

import copy
import random
import sys
import warnings
from contextlib import ExitStack, nullcontext
from functools import lru_cache
from unittest import mock

import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.utils._pytree import tree_leaves, tree_map

import blocktensor as bt

from .helpers import FORMATS, dense
from .settings import low_thresholds

OPS = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}

# These entries are in-place ops, whose result is rounded into the input.
RANDOM_FILLS = ("cauchy", "exponential", "geometric", "log_normal", "normal", "uniform")
# Products add in another order than torch's. A softmax of large logits between two of them magnifies that.
TOLERANCE, MAGNIFIED = 1e-5, {"nn.functional.multi_head_attention_forward": 1e-3}


def one_by_one():
    """Most samples have a few dozen elements, so only tiny pieces take them down the paths of large tensors."""
    return low_thresholds(piece=4)


class WrongValue(AssertionError):
    pass


def is_quantizable(value):
    return type(value) is torch.Tensor and value.dtype == torch.float32 and value.layout == torch.strided


def call(op, inputs, **more):
    first, args, kwargs = inputs
    torch.default_generator.manual_seed(0)  # torch.manual_seed records the stack, for CUDA
    return op(first, *args, **kwargs, **more)


def compare(op, result, expected):
    result, expected = tree_leaves(tree_map(dense, result)), tree_leaves(expected)
    try:
        if getattr(op, "has_nondeterministic_output", False) or "empty" in op.name:
            assert [(t.shape, t.dtype) for t in result] == [(t.shape, t.dtype) for t in expected]
        else:
            tolerance = MAGNIFIED.get(op.name, TOLERANCE)
            sizes = [
                float(t.nan_to_num(0, 0, 0).abs().max())
                for t in expected
                if is_quantizable(t) and t.numel() and t.is_cpu
            ]
            torch.testing.assert_close(
                result, expected, equal_nan=True, rtol=tolerance, atol=tolerance * max([1, *sizes])
            )
    except AssertionError as error:
        raise WrongValue(str(error)) from None


def check_sample(op, sample, name):
    """Returns False if the op does not run on the dequantized inputs either."""

    def quantized():
        inputs = (sample.input, sample.args, sample.kwargs)
        return tree_map(
            lambda value: bt.quantize(value, name) if is_quantizable(value) else copy.deepcopy(value), inputs
        )

    try:
        inputs = tree_map(dense, quantized())
        expected = call(op, inputs)
    except Exception:
        return False
    if op.name in RANDOM_FILLS and expected is inputs[0]:
        expected = bt.quantize(expected, name).dequantize()
    compare(op, call(op, quantized()), expected)
    if not op.supports_out:
        return True

    def outputs(make):
        like = expected if isinstance(expected, (torch.Tensor, list)) else tuple(expected)
        return tree_map(lambda t: make(torch.zeros_like(t)), like)

    try:
        dense_out = outputs(lambda t: t)
        call(op, tree_map(dense, quantized()), out=dense_out)
    except Exception:
        return True
    out = outputs(lambda t: t)
    returned = call(op, quantized(), out=out)
    assert returned is None or all(a is b for a, b in zip(tree_leaves(returned), tree_leaves(out), strict=True))
    compare(op, out, dense_out)

    # A quantized `out` holds the dense result, rounded once. The format is one that no input has.
    rounded = lambda t: bt.quantize(t, "mxint8") if is_quantizable(t) else t  # noqa: E731
    out = outputs(rounded)
    returned = call(op, quantized(), out=out)
    assert returned is None or all(a is b for a, b in zip(tree_leaves(returned), tree_leaves(out), strict=True))
    exact = outputs(lambda t: t)
    call(op, quantized(), out=exact)
    compare(op, out, tree_map(lambda t: dense(rounded(t)), exact))
    return True


@lru_cache(maxsize=1)  # making an op's samples takes far longer than checking a few
def samples_of(name):
    torch.default_generator.manual_seed(0)
    # torch walks the stack to find the running test case, of which there is none, and again for each seed.
    with ExitStack() as stack:
        for module in (common_utils, core):
            stack.enter_context(mock.patch.object(module, "extract_test_fn", return_value=None, create=True))
        stack.enter_context(mock.patch.object(torch, "manual_seed", torch.default_generator.manual_seed))
        return list(OPS[name].sample_inputs("cpu", torch.float32))


def check_op(name, limit=None, setting=nullcontext):
    """The number of samples that were checked, each inside `with setting()`. Raises if one fails."""
    op, rng = OPS[name], random.Random(name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = samples_of(name)
        chosen = rng.sample(samples, min(limit or len(samples), len(samples)))
        with setting():
            return sum(check_sample(op, sample, rng.choice([f for f in FORMATS if f != "mxint8"])) for sample in chosen)


def main():
    passed, failed = [], {}
    for name in sys.argv[1:] or OPS:
        try:
            passed.append(check_op(name))
            check_op(name, setting=one_by_one)
        except Exception as error:
            failed[name] = error
            print(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
    count, wrong = sum(map(bool, passed)), sum(isinstance(error, WrongValue) for error in failed.values())
    print(f"{count} of {count + len(failed)} ops pass, on {sum(passed)} samples; {wrong} give a wrong value")


if __name__ == "__main__":
    main()
