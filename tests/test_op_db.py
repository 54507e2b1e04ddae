"""A seeded sample of each op in torch's op database. `python -m tests.op_db` runs every sample."""

import pytest

from .op_db import OPS, check_op

# These reinterpret dense memory, which a quantized tensor does not have.
UNSUPPORTED = ("view_as_complex",)


@pytest.mark.parametrize("name", OPS)
def test_op(name):
    if name in UNSUPPORTED:
        with pytest.raises(TypeError, match=r"dequantize\(\) first"):
            check_op(name)
    elif not check_op(name, limit=6) and not check_op(name):
        pytest.skip("does not run on dense CPU tensors with these values")
