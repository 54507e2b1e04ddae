"""A bad file gets one line that names it and the cause."""

import json
import os
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

import blocktensor as bt

from ..helpers import failure, run, varied
from ..tiny_models import save_tiny_model
from .foreign import edit_config

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
CODES = torch.ones(256, 256).to(torch.float8_e4m3fn)
BYTES = torch.ones(8, 16, dtype=torch.uint8)


def assert_refused(path, culprit, cause):
    for arguments in (("inspect", path), ("convert", path, path.parent / "never")):
        line = failure(*arguments)
        assert f"{culprit}: " in line
        assert cause in line
    with pytest.raises(ValueError, match=r"^load: "):
        bt.load(path)
    assert not (path.parent / "never").exists()


def split_file(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join_file(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def one_tensor(**changes):
    return join_file({"a": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} | changes})


def gguf_file(tensors=0, keys=0, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest


def gguf_tensor(shape, kind=0, offset=0, name=b"a"):
    return struct.pack(f"<Q1sI{len(shape)}QIQ", 1, name, len(shape), *shape, kind, offset)


KEY = struct.pack("<Q1s", 1, b"k")
FILES = {
    "empty": (b"", "neither safetensors nor GGUF"),
    "web page": (b"<!DOCTYPE html><html>", "neither safetensors nor GGUF"),
    "lfs": (LFS, "Git LFS pointer"),
    "zip": (b"PK\x03\x04" + bytes(60), "it is a pickle"),
    "pickle": (b"\x80\x02cos\nsystem\n.", "it is a pickle"),
    "long header": (struct.pack("<Q", 1 << 60) + b"{}", "truncated"),
    "no json": (struct.pack("<Q", 2) + b"{x", "header is damaged"),
    "huge tensor": (one_tensor(shape=[1 << 40], data_offsets=[0, 1 << 40]), "truncated"),
    "huge and empty": (one_tensor(shape=[0, 1 << 62]), "no file can hold"),
    "rank": (one_tensor(shape=[0] * 17), "17 dims, more than the limit of 16"),
    "newer": (join_file({"__metadata__": {"blocktensor": '{"version": 3}'}}), "version 3 of the convention"),
    "deep json": (join_file({"__metadata__": {"blocktensor": "[" * 100_000}}), "JSON is damaged"),
    "gguf version": (gguf_file(version=4), "version 4 of GGUF"),
    "gguf byte order": (gguf_file(version=3 << 24), "big-endian"),
    "gguf counts": (gguf_file(tensors=1 << 60), "over the limit"),
    "gguf string": (gguf_file(keys=1, rest=struct.pack("<Q", 1 << 60)), "truncated"),
    "gguf array": (gguf_file(keys=1, rest=KEY + struct.pack("<IIQ", 9, 4, 1 << 60)), "truncated"),
    "gguf strings": (gguf_file(keys=1, rest=KEY + struct.pack("<IIQ", 9, 8, 1 << 60)), "limit of 2000000 strings"),
    "gguf nesting": (gguf_file(keys=1, rest=KEY + struct.pack("<IIQ", 9, 9, 1)), "array of arrays"),
    "gguf size": (gguf_file(1, rest=gguf_tensor([1 << 40])), "truncated: 'a' ends at byte"),
    "gguf overflow": (gguf_file(1, rest=gguf_tensor([1 << 32] * 2)), "no file can hold"),
    "gguf rank": (gguf_file(1, rest=gguf_tensor([1] * 5)), "5 dims"),
    "gguf type": (gguf_file(1, rest=gguf_tensor([32], 999)), "unknown type 999"),
    "gguf blocks": (gguf_file(1, rest=gguf_tensor([33], 8)), "no whole blocks of Q8_0"),
    "gguf overlap": (gguf_file(2, rest=gguf_tensor([8]) + gguf_tensor([8], name=b"b") + bytes(99)), "overlaps"),
}


@pytest.mark.parametrize("case", FILES)
def test_files(case, tmp_path):
    data, cause = FILES[case]
    (path := tmp_path / ("a.gguf" if "gguf" in case else "a.safetensors")).write_bytes(data)
    assert_refused(path, path, cause)


@pytest.mark.filterwarnings("ignore:save")
@pytest.mark.parametrize("name", ["a.safetensors", "a.gguf"])
@pytest.mark.parametrize("size", [-1, -1000, 40])
def test_truncated_files(name, size, tmp_path):
    bt.save({"w": bt.quantize(varied(64, 64), "q4_0")}, path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:size])
    assert_refused(path, path, "truncated")


def test_a_header_over_the_limit(tmp_path):
    with (path := tmp_path / "a.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 16_000_001) + b"{")
        file.truncate(26_000_000)
    assert_refused(path, path, "over the limit of 16000000")


def ct(weights, **settings):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}, **settings}


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
PACKED = {
    "a.weight_packed": BYTES.view(torch.int32),
    "a.weight_shape": torch.tensor([8, 32]),
    "a.weight_scale": torch.ones(8, 1),
}
NVFP4 = {"a.weight": BYTES, "a.weight_scale": CODES[:8, :2].clone(), "a.weight_scale_2": torch.tensor(1.0)}
FOLDERS = {
    "no scale": (FP8, {"a.weight": CODES}, "'a.weight' needs 'a.weight_scale_inv', which is missing"),
    "no weight": (FP8, {"a.weight_scale_inv": torch.ones(2, 2)}, "belongs to no weight"),
    "scale shape": (FP8, {"a.weight": CODES, "a.weight_scale_inv": torch.ones(4, 1)}, "[4, 1], but [2, 2] is needed"),
    "scale type": (FP8, {"a.weight": CODES, "a.weight_scale_inv": torch.ones(2, 2).int()}, "has type int32"),
    "no config": (None, PACKED, "nothing says how"),
    "bare codes": ({}, {"a.weight": CODES}, "neither its scale nor the convention"),
    "no outer scale": ({"quant_method": "modelopt"}, NVFP4 | {"a.weight_scale_2": None}, "needs 'a.weight_scale_2'"),
    "awq scales": ({"quant_method": "modelopt"}, NVFP4 | {"a.pre_quant_scale": torch.ones(32)}, "as AWQ does"),
    "no expert scales": ({"quant_method": "mxfp4"}, {"e.down_proj_blocks": BYTES[None]}, "needs 'e.down_proj_scales'"),
    "g_idx": (ct(INT4), PACKED | {"a.weight_g_idx": torch.arange(32).int() % 2}, "has groups of 16, but the scales"),
    "no zero point": (ct(INT4 | {"symmetric": False}), PACKED, "needs 'a.weight_zero_point'"),
    "stray zero point": (ct(INT4), PACKED | {"a.weight_zero_point": torch.ones(1, 1).int()}, "is not zero"),
    "false shape": (ct(INT4), PACKED | {"a.weight_shape": torch.tensor([8, 1 << 50])}, "cannot hold a weight"),
    "no biases": (
        {"bits": 4, "group_size": 32},
        {"a.weight": BYTES.view(torch.uint32), "a.scales": torch.ones(8, 1)},
        "needs 'a.biases'",
    ),
    "gptq by name": (None, {"a.qweight": BYTES, "a.g_idx": BYTES.clone()}, "nothing says how"),
    "bitsandbytes by name": (None, {"a.weight": BYTES, "a.weight.absmax": torch.ones(1)}, "belongs to no weight"),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_tensors_that_do_not_fit_their_convention(case, tmp_path):
    settings, tensors, cause = FOLDERS[case]
    save_file({name: each for name, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    if settings is not None:
        edit_config(tmp_path, quantization_config=settings)
    assert_refused(tmp_path, tmp_path / "model.safetensors", cause)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "hqq"}, "quantized with HQQ, which is not supported"),
        ({"quant_method": "next"}, "quantized with 'next'"),
        ({"quant_algo": "W4A8_AWQ"}, "ModelOpt's 'W4A8_AWQ' is not supported"),
        (ct(INT4, transform_config={"config_groups": {"u": {}}}), "rotated weights"),
        (ct(INT4 | {"group_size": 0, "strategy": "group"}), "'group_size' is 0"),
        (ct(INT4 | {"num_bits": 8}), "none of its config_groups fits"),
        ("fp8", "'quantization_config' is 'fp8', not an object"),
    ],
)
def test_configs(settings, cause, tmp_path):
    save_file(PACKED, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=settings)
    assert_refused(tmp_path, tmp_path / "config.json", cause)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"{", "JSON is damaged"), (b"[]", "not an object"), (LFS, "LFS"), (b"[" * 4_000_000, "limit")],
    ids=["cut", "list", "lfs", "huge"],
)
def test_config_files(data, cause, tmp_path):
    bt.save({}, tmp_path)
    (tmp_path / "config.json").write_bytes(data)
    assert_refused(tmp_path, tmp_path / "config.json", cause)


def test_indexes(tmp_path):
    bt.save({"a": torch.ones(9), "b": torch.ones(9)}, folder := tmp_path / "in", max_shard_size=1)
    index, second = folder / "model.safetensors.index.json", folder / "model-00002-of-00002.safetensors"
    places = json.loads(index.read_text())["weight_map"]
    outside = second.rename(tmp_path / "outside.safetensors")
    assert_refused(folder, second, "the file is missing")
    second.symlink_to("nowhere")
    assert_refused(folder, second, "a link to nothing")
    second.unlink()
    os.mkfifo(second)
    assert_refused(folder, second, "not a regular file")
    for place in ("../outside.safetensors", str(outside), "x/../../outside.safetensors", "..\\outside.safetensors"):
        index.write_text(json.dumps({"weight_map": places | {"b": place}}))
        assert_refused(folder, index, "points outside its folder")
    index.write_text(json.dumps({"weight_map": places | {"b": places["a"]}}))
    assert_refused(folder, folder / places["a"], "it lacks 'b'")


def test_folders_without_one_clear_checkpoint(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, tmp_path / "pytorch_model.bin", "it is a pickle")
    for name in "ab":
        bt.save({}, tmp_path / f"{name}.safetensors")
    assert_refused(tmp_path, tmp_path, "several checkpoints, ['a.safetensors', 'b.safetensors']")
    assert_refused(tmp_path / "absent", tmp_path / "absent", "no such file or folder")


def test_a_scale_that_mx_cannot_hold(tmp_path):
    save_file(
        {"e.down_proj_blocks": BYTES[None, None], "e.down_proj_scales": BYTES[None, None, :, 0] * 255},
        tmp_path / "a.safetensors",
    )
    assert "scale of 2^128" in failure("convert", tmp_path / "a.safetensors", tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 1 << 20}, "but the config gives"),
        ({"num_hidden_layers": 10**9}, "more than it has tensors"),
        ({"num_hidden_layers": 3}, "it lacks 9 weights"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "we run no code from a checkpoint"),
    ],
)
def test_a_config_that_does_not_fit_the_weights(changes, cause, tmp_path):
    run("quantize", save_tiny_model(tmp_path), tmp_path / "q", "--format", "q8_0")
    edit_config(tmp_path / "q", **changes)
    (tmp_path / "q/own.py").write_text("raise SystemExit")
    assert cause in failure("generate", tmp_path / "q")


def test_weights_that_the_model_leaves_out_warn(tmp_path):
    save_tiny_model(tmp_path)
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="no place for 9 tensors"):
        bt.load_model(tmp_path)


def test_our_files_without_their_metadata(tmp_path):
    bt.save({"w": bt.quantize(varied(4, 64), "q4_0")}, tmp_path / "a.safetensors")
    save_file(load_file(tmp_path / "a.safetensors"), tmp_path / "b.safetensors")
    assert_refused(tmp_path / "b.safetensors", tmp_path / "b.safetensors", "nothing says how")
