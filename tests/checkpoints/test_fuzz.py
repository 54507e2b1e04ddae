"""Damaged metadata either opens and reads, or gets our own error. FUZZ_ROUNDS=20000 makes a long run."""

import json
import os
import random
from contextlib import suppress

import pytest
import torch

import blocktensor as bt
from blocktensor._checkpoint.errors import CheckpointError
from blocktensor._checkpoint.files.side_files import side_json
from blocktensor._checkpoint.inventory import inventory
from blocktensor._checkpoint.reader import open_model
from blocktensor._checkpoint.writer import Destination, write_checkpoint

from ..helpers import run
from ..tiny_models import save_tiny_model
from . import foreign
from .test_bad_files import join_file, split_file
from .test_gguf import tiny_with_rope, with_tokenizer
from .test_native import version_1_tensors

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
VALUES = [
    None,
    True,
    False,
    -1,
    0,
    1,
    2,
    3,
    16,
    1 << 31,
    1 << 62,
    1 << 70,
    0.5,
    float("nan"),
    "",
    "x",
    "\ud800",
    [],
    {},
]
VALUES += [
    "float32",
    "uint8",
    "float8_e8m0fnu",
    "e4m3",
    "int8",
    "channel",
    "block",
    "tensor",
    [1],
    [0, 0],
    [-1, -1],
    [[]],
    [{}],
]


def mutated(value, rng):
    """With one place changed, which may lie in JSON inside a string."""
    if isinstance(value, str) and value.startswith("{") and value.endswith("}") and rng.random() < 0.95:
        with suppress(ValueError):
            return json.dumps(mutated(json.loads(value), rng))
    if not (isinstance(value, (dict, list)) and value and rng.random() < 0.93):
        return rng.choice(VALUES)
    value = value.copy()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value


def damaged(path, rng):
    if path.suffix == ".gguf":
        data = bytearray(path.read_bytes())
        end = data.rindex(b".weight") + 50
        for _ in range(rng.choice([1, 1, 3])):
            place = rng.choice([rng.randrange(900), rng.randrange(end), rng.randrange(end - 1500, end)])
            data[place] = rng.choice([0, 1, 2, 8, 9, 255, data[place] ^ 1, rng.randrange(256)])
        return data
    if path.suffix == ".json":
        value = json.loads(path.read_text())
        key = rng.choice([key for key in value if "quant" in key or "rope" in key] or list(value))
        return json.dumps(
            value | {key: mutated(value[key], rng)} if rng.random() < 0.7 else mutated(value, rng)
        ).encode()
    header, data = split_file(path)
    name = rng.choice([name for name in header if name != "__metadata__"])
    if rng.random() < 0.6 and header.get("__metadata__"):
        header["__metadata__"] = mutated(header["__metadata__"], rng)
    elif rng.random() < 0.3:
        header[f"{name}_"] = header.pop(name)
    else:  # the same bytes under another type or shape
        count = header[name]["data_offsets"][1] - header[name]["data_offsets"][0]
        kind, size = rng.choice([("U8", 1), ("I8", 1), ("F8_E4M3", 1), ("F16", 2), ("F32", 4), ("I32", 4), ("U32", 4)])
        rows = rng.choice([[], [1], [2], [1, 1], header[name]["shape"][:-1]])
        header[name] |= {"dtype": kind, "shape": [*rows, count // size // max(torch.Size(rows).numel(), 1)]}
    return join_file(header, data)


def ranks(folder):
    model = bt.load_model(save_tiny_model(folder / "dense", "qwen3_moe"))
    bt.quantize_model(model, "nvfp4")
    bt.save(model.state_dict(), folder / "whole", config=model.config.to_dict())
    run("shard", folder / "whole", folder / "ranks", "--ranks", 2)
    return folder / "ranks"


def gguf_model(folder):
    run("quantize", tiny_with_rope(folder, "wide", "llama3"), folder / "gguf", "--format", "nvfp4", "--to", "gguf")
    return folder / "gguf"


def gguf_pieces(folder):
    with_tokenizer(folder, "pieces")
    run("convert", folder / "a.gguf", folder / "gguf", "--to", "gguf")
    return folder / "gguf"


SEEDS = {
    "ours": lambda folder: bt.save(version_1_tensors(), folder, max_shard_size=200),
    "ranks": ranks,
    "gguf": gguf_model,
    "gguf pieces": gguf_pieces,
    "to gguf": lambda folder: tiny_with_rope(folder, "llama", "llama3"),
    "gpt-oss": foreign.gpt_oss,
    "fp8": lambda folder: foreign.block_fp8(folder, "llama"),
    "modelopt": foreign.modelopt,
    "int4": lambda folder: foreign.compressed_tensors(folder, "W4A16_ASYM"),
    "nvfp4": lambda folder: foreign.compressed_tensors(folder, "NVFP4"),
    "torchao": lambda folder: foreign.torchao(folder, "nvfp4", True),
    "torchao float8": lambda folder: foreign.torchao(folder, "float8"),
    "mlx": lambda folder: foreign.mlx(folder, "affine", 4, 64),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rounds", [25, pytest.param(ROUNDS, marks=pytest.mark.slow)], ids=["short", "long"])
def test_damaged_metadata(seed, rounds, tmp_path):
    folder = made if isinstance(made := SEEDS[seed](tmp_path), os.PathLike) else tmp_path
    ignored = ("generation", "chat") if seed == "to gguf" else ("generation", "tokenizer")
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith(ignored))
    rng, refused = random.Random(seed), 0
    for _ in range(rounds):
        path = rng.choice(files)
        data = damaged(path, rng)
        original = path.rename(tmp_path / "original")  # mapped files may not be written over
        path.write_bytes(data)
        try:
            checkpoint = open_model(folder)
            json.dumps(inventory(checkpoint))
            for entry in checkpoint.entries.values():
                tensor = entry.read()
                assert (tensor.shape, tensor.dtype) == (entry.shape, entry.dtype)
                if entry.layout:
                    tensor.dequantize()
            if seed == "to gguf":
                write_checkpoint(checkpoint, Destination(tmp_path / "out/a.gguf", overwrite=True))
            if seed.startswith("gguf"):
                for name in checkpoint.side_files:
                    side_json(checkpoint.side_files, name)
        except CheckpointError:
            refused += 1
        original.replace(path)
    assert 0 < refused < rounds
