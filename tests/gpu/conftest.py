"""Fixtures for the tests of the Triton backend, which use a GPU if there is one, and Triton's interpreter otherwise.

`python -m tests.gpu` runs this folder without the conftest.py above it. So these tests may need only torch, Triton,
NumPy and pytest, and they must pass without the C++ extension.
"""

import importlib.util
import os
import warnings

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _triton():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton, which is built for Linux")
    torch.manual_seed(0)
    with warnings.catch_warnings():
        for category in (RuntimeWarning, DeprecationWarning):  # NumPy gives these in the interpreter.
            warnings.simplefilter("ignore", category)
        yield
