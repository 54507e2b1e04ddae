"""Neither torch's default dtype nor its default device changes what is loaded or saved."""

from contextlib import ExitStack, contextmanager

import gguf
import numpy as np
import pytest
import torch

import blocktensor as bt
from blocktensor._checkpoint.reader import open_model
from blocktensor._checkpoint.safetensors.sink import Sink
from blocktensor._checkpoint.writer import Destination, write_checkpoint

from ..helpers import assert_same_tensors, contents, run
from ..tiny_models import save_tiny_model
from .foreign import edit_config
from .test_lookups import WRITTEN, sample

pytestmark = pytest.mark.filterwarnings("ignore")

DEFAULTS = [torch.bfloat16, torch.float64, "meta"]
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
FACTORS = [1 + index / 7 for index in range(16)]
ROPES = {
    "llama3": {"factor": 8.0, **LLAMA3},
    "longrope": {"attention_factor": 1, "short_factor": FACTORS, "long_factor": FACTORS},
}


@contextmanager
def under(default):
    before = torch.get_default_dtype()
    try:
        torch.set_default_dtype(default if isinstance(default, torch.dtype) else before)
        with ExitStack() if isinstance(default, torch.dtype) else torch.device(default):
            yield
    finally:
        torch.set_default_dtype(before)


def assert_loads_alike_under_any_default(path):
    expected = dict(bt.load(path))
    for default in DEFAULTS:
        with under(default):
            tensors = dict(bt.load(path))
        assert_same_tensors(tensors, expected)


@pytest.mark.parametrize(("convention", "name"), WRITTEN)
def test_saving_and_loading(convention, name, tmp_path):
    bt.save(tensors := sample(name), tmp_path / "usual", convention)
    assert_loads_alike_under_any_default(tmp_path / "usual")
    for default in DEFAULTS:
        with under(default):
            bt.save(tensors, tmp_path / str(default), convention)
        assert contents(tmp_path / str(default)) == contents(tmp_path / "usual")


@pytest.mark.parametrize(
    ("convention", "name"), [("compressed-tensors", "nvfp4"), ("fp8", "fp8_block"), ("gguf", "q4_0")]
)
def test_rounding_again(convention, name, tmp_path):
    tensors = sample("bfp4")
    for default in (torch.float32, *DEFAULTS):
        with under(default):
            bt.save(tensors, tmp_path / str(default), convention, requantize=name)
        assert contents(tmp_path / str(default)) == contents(tmp_path / str(torch.float32))


@pytest.mark.parametrize("rope", ROPES)
def test_a_model_to_gguf_and_back(rope, tmp_path):
    run("quantize", save_tiny_model(tmp_path / "dense", "wide"), tmp_path / "q", "--format", "nvfp4")
    edit_config(tmp_path / "q", rope_parameters={"rope_type": rope, "rope_theta": 500000.0, **ROPES[rope]})
    results = []
    for default in (torch.float32, *DEFAULTS):
        there, back = tmp_path / f"{default}.gguf", tmp_path / str(default)
        with under(default):
            bt.save(bt.load(tmp_path / "q"), there)
            write_checkpoint(open_model(there), Destination(back))
        results.append((there.read_bytes(), contents(back)))
        assert results[-1] == results[0], default


def test_files_per_rank(tmp_path):
    run("quantize", save_tiny_model(tmp_path / "dense"), tmp_path / "whole", "--format", "nvfp4")
    run("shard", tmp_path / "whole", tmp_path / "ranks", "--ranks", 3)
    assert_loads_alike_under_any_default(tmp_path / "ranks")


def test_a_gguf_type_that_loads_as_dense(tmp_path):
    kind, writer = gguf.GGMLQuantizationType.Q5_1, gguf.GGUFWriter(tmp_path / "a.gguf", "test")
    writer.add_tensor("a", gguf.quantize(torch.randn(4, 64).numpy(), kind), raw_dtype=kind)
    writer.add_tensor("none", np.zeros((0, 2), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_loads_alike_under_any_default(tmp_path / "a.gguf")


def with_storage_of(nbytes):
    tensor = torch.ones(64, 64).t()[1:]
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.mark.parametrize("kind", ["meta", "freed", "shrunk", "wrapper"])
def test_the_sink_takes_only_real_memory(kind, tmp_path):
    tensor = {
        "meta": torch.ones(4, device="meta"),
        "freed": with_storage_of(0),
        "shrunk": with_storage_of(64),
        "wrapper": bt.quantize(torch.ones(32), "q8_0"),
    }[kind]
    with ExitStack() as cleanup, pytest.raises(ValueError, match="'a' has no values in the CPU's memory"):
        Sink(tmp_path, cleanup).add({"a": tensor})


@pytest.mark.parametrize("convention", ["blocktensor", "gguf"])
def test_a_tensor_whose_storage_was_freed(convention, tmp_path):
    with pytest.raises(ValueError, match=r"^save: the storage of 'a' has been freed"):
        bt.save({"a": with_storage_of(0)}, tmp_path, convention)
