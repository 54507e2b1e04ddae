"""A seeded sample of each op in torch's op database. `python -m tests.op_db` runs every sample."""

from collections import Counter

import pytest

from ..op_db import OPS, check_op, one_by_one
from ..settings import DEFAULTS

# These reinterpret dense memory, which a quantized tensor does not have.
UNSUPPORTED = ("view_as_complex",)
SETTINGS = {"in pieces": one_by_one, **DEFAULTS}


@pytest.mark.parametrize("name", OPS)
def test_op(name):
    if name in UNSUPPORTED:
        with pytest.raises(TypeError, match=r"dequantize\(\) first"):
            check_op(name)
    elif not check_op(name, limit=6) and not check_op(name):
        pytest.skip("does not run on dense CPU tensors with these values")


@pytest.mark.parametrize("first", range(16))
@pytest.mark.covering(first=[0])
def test_ops_under_other_settings(first):
    failures, checked = {}, Counter()
    for name in [name for name in OPS if name not in UNSUPPORTED][first::16]:
        for label, setting in SETTINGS.items():
            try:
                checked[label] += check_op(name, limit=2 if setting is one_by_one else 1, setting=setting)
            except Exception as error:
                failures[name, label] = repr(error)[:300]
    assert not failures
    assert all(checked[label] > 25 for label in SETTINGS)
