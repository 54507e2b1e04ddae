"""GGUF's block types, against the gguf package's decoders. Random bytes reach every code, scale and sign."""

import gguf
import numpy as np
import pytest
import torch

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_parts, rebuilt

# For each type, where its records have a float16.
HALVES = {"q4_1": (0, 2), "q5_0": (0,), "q5_1": (0, 2), "iq4_nl": (0,), "iq4_xs": (0,)}
HALVES |= {"q2_k": (80, 82), "q3_k": (108,), "q4_k": (0, 2), "q5_k": (0, 2), "q6_k": (208,)}
every_type = pytest.mark.parametrize("name", HALVES)


def random_rows(name, rows=6, columns=768):
    kind, rng = gguf.GGMLQuantizationType[name.upper()], np.random.default_rng(0)
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    records = rng.integers(0, 256, (rows * columns // elements, size), dtype=np.uint8)
    for at in HALVES[name]:
        records[:, at + 1] &= 0xBF  # finite
        records[::7, at : at + 2] = 0
    return kind, records.reshape(rows, -1)


def written_by_gguf(path, kind, data):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("w", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return bt.load(path)["w"]


def saved_bytes(path, tensor):
    with pytest.warns(UserWarning, match="no config"):
        bt.save({"w": tensor}, path, "gguf")
    (stored,) = gguf.GGUFReader(path).tensors
    return stored.tensor_type, np.array(stored.data)


@every_type
def test_values_and_bytes_survive(name, backend, tmp_path):
    kind, data = random_rows(name)
    q = written_by_gguf(tmp_path / "in.gguf", kind, data)
    assert q.format.name == name
    assert q.nbytes <= 1.05 * data.nbytes
    assert_same_bits(q, torch.from_numpy(gguf.dequantize(data, kind)))
    assert_same_parts(rebuilt(q), q)
    stored_kind, stored = saved_bytes(tmp_path / "out.gguf", q)
    assert stored_kind == kind
    assert np.array_equal(stored, data)


@every_type
def test_pieces_cut_through_super_blocks_join_to_the_same_bytes(name, tmp_path):
    kind, data = random_rows(name)
    q = written_by_gguf(tmp_path / "in.gguf", kind, data)
    bt.save(dict(zip("abcd", q.split([100, 7, 300, 361], 1), strict=True)), tmp_path / "pieces.safetensors")
    pieces = bt.load(tmp_path / "pieces.safetensors")
    joined = torch.cat([pieces[key] for key in "abcd"], 1)
    assert np.array_equal(saved_bytes(tmp_path / "out.gguf", joined)[1], data)


def test_what_a_record_cannot_hold_is_refused(tmp_path):
    q = bt.quantize(torch.randn(2, 768), "q4_k")
    with pytest.raises(ValueError, match="gguf holds"):
        bt.save({"w": q[:, 32:544]}, tmp_path / "cut.gguf", "gguf")
    with pytest.raises(ValueError, match="outside Q4_K's range of 0 to 63"):
        bt.save({"w": rebuilt(q, scale=q.scale + 64)}, tmp_path / "wide.gguf", "gguf")
    assert not list(tmp_path.iterdir())
