"""A lookup in what `bt.load` returns has the values of the file, or all that was written to an earlier lookup."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import blocktensor as bt
from blocktensor._checkpoint.files.mapping import is_mapped

from ..helpers import assert_same_bits, assert_same_tensors, contents, run, varied
from ..tiny_models import save_tiny_model
from .test_bad_files import join_file

pytestmark = pytest.mark.filterwarnings("ignore")

WRITTEN = [
    *(("blocktensor", name) for name in ("nvfp4", "int4", "mxfp6_e2m3")),
    *(("compressed-tensors", name) for name in ("nvfp4", "mxfp4", "fp8", "int4", "int8", "q8_0")),
    *(("gguf", name) for name in ("nvfp4", "mxfp4", "q4_0")),
    ("fp8", "fp8_block"),
    ("dense", "q8_0"),
]


def sample(name):
    return {
        "up.weight": bt.quantize(varied(128, 256), name),
        "norm.weight": varied(7),
        "step": torch.tensor(3),
        "none": torch.ones(0, 2),
    }


def is_kept(tensor):
    return all(map(is_mapped, tensor._holder.packed.tensors() if isinstance(tensor, bt.BlockTensor) else [tensor]))


def assert_lookups_never_mix(path):
    for name in bt.load(path):
        tensors = bt.load(path)
        earlier = tensors[name]
        expected, kept = earlier.clone(), is_kept(earlier)
        for _ in range(2):
            written = tensors[name].mul_(-3)
            assert_same_bits(written, expected.clone().mul_(-3))
            expected = written.clone() if kept else expected
            assert_same_tensors({"later": tensors[name], "earlier": earlier}, {"later": expected, "earlier": expected})


@pytest.mark.parametrize(("convention", "name"), WRITTEN)
def test_a_write_reaches_other_lookups_whole_or_not_at_all(convention, name, tmp_path):
    tensors = sample(name)
    bt.save(tensors | {"tied": tensors["norm.weight"], "lm_head.weight": tensors["up.weight"]}, tmp_path, convention)
    before = contents(tmp_path)
    assert_lookups_never_mix(tmp_path)
    assert contents(tmp_path) == before


def test_edits_in_our_convention_reach_tied_names_and_the_saved_file(tmp_path):
    expected = sample("nvfp4")
    bt.save(expected | {"lm_head.weight": expected["up.weight"]}, tmp_path / "a")
    tensors = bt.load(tmp_path / "a")
    with torch.inference_mode():
        assert not tensors["norm.weight"].is_inference()
    for each in (tensors, expected):
        each["up.weight"][3, 5] = 1e6  # changes the grid
        each["norm.weight"].zero_()
    bt.save(tensors, tmp_path / "b")
    assert_same_tensors(bt.load(tmp_path / "b"), expected | {"lm_head.weight": expected["up.weight"]})


def test_files_per_rank(tmp_path):
    run("quantize", save_tiny_model(tmp_path / "dense"), tmp_path / "whole", "--format", "nvfp4")
    run("shard", tmp_path / "whole", tmp_path / "ranks", "--ranks", 2)
    assert_lookups_never_mix(tmp_path / "ranks")


def test_edits_are_saved_from_a_dict(tmp_path):
    bt.save(sample("nvfp4"), tmp_path, "compressed-tensors")
    edited = dict(bt.load(tmp_path))
    edited["up.weight"].mul_(-3)
    bt.save(edited, tmp_path, overwrite=True)
    assert_same_tensors(bt.load(tmp_path), edited)


@pytest.mark.parametrize("name", ["a.safetensors", "a.gguf"])
def test_lookups_cost_neither_memory_nor_descriptors(name, tmp_path):
    bt.save({str(index): torch.full([5], index) for index in range(300)}, tmp_path / name)
    descriptors, tensors = len(os.listdir("/dev/fd")), bt.load(tmp_path / name)
    assert all(map(is_mapped, [tensors[key] for key in tensors for _ in range(3)]))
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_many_lookups_of_a_tensor_that_is_only_partly_mapped(tmp_path):
    bt.save(sample("nvfp4"), tmp_path, "compressed-tensors")
    tensors = bt.load(tmp_path)
    original = tensors["up.weight"].clone()
    with ThreadPoolExecutor(4) as threads:
        many = list(threads.map(lambda _: tensors["up.weight"].mul_(-3), range(50)))
    for each in many:
        assert_same_bits(each, original.clone().mul_(-3))


@pytest.mark.parametrize("convention", ["blocktensor", "gguf"])
@pytest.mark.parametrize("change", ["deleted", "replaced", "left behind"])
def test_the_values_are_those_of_the_file_that_was_opened(convention, change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bt.save(expected := sample("q8_0"), "m", convention)
    tensors = bt.load("m")
    if change == "deleted":
        shutil.rmtree("m")
    elif change == "replaced":
        bt.save(sample("q8_0"), "m", convention, overwrite=True)
    else:
        monkeypatch.chdir("m")
    assert_same_tensors(tensors, expected)


def test_a_file_that_was_cut_short_after_it_was_opened(tmp_path):
    bt.save(sample("q8_0"), path := tmp_path / "a.safetensors")
    tensors = bt.load(path)
    os.truncate(path, 10)
    with pytest.raises(ValueError, match="written over since it was opened"):
        tensors["up.weight"]


def test_tensors_in_any_order_and_at_any_offset(tmp_path):
    header = {
        "a": {"dtype": "I32", "shape": [2], "data_offsets": [3, 11]},
        "b": {"dtype": "F32", "shape": [0], "data_offsets": [3, 3]},
        "c": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "d": {"dtype": "I16", "shape": [], "data_offsets": [11, 13]},
    }
    (path := tmp_path / "a.safetensors").write_bytes(join_file(header, bytes(range(13))))
    assert_same_tensors(bt.load(path), load_file(path))
