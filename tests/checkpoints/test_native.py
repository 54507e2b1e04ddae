"""Our own convention holds anything."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

import blocktensor as bt
from blocktensor._checkpoint.files.mapping import is_mapped
from blocktensor._checkpoint.safetensors import sink
from blocktensor._checkpoint.safetensors.stored import DTYPES

from ..helpers import ALL_FORMATS, CUSTOM, ROOT, assert_same_bits, assert_same_tensors, contents, rebuilt, run, varied


def assorted(fmt):
    q = bt.quantize(varied(40, 300, dtype=torch.bfloat16), fmt)
    other = bt.quantize(varied(7, 300, dtype=torch.bfloat16) * 9, fmt)
    return {
        "whole": q,
        "cut": q[3:, 21:280],
        "transposed": q[:, 1:].t(),
        "joined": torch.cat([q[:5], other]),
        "stacked": torch.stack([q[:7], other]).mT,
        "stepped": q[::3, ::7],
        "expanded": q[:1].expand(3, -1),
        "row": q[4],
        "scalar": q[2, 5],
        "empty": q[:0],
        "no columns": q[:, :0],
        "square blocks": bt.quantize(varied(2, 9, 9, dtype=torch.float16), fmt, block_size=(4, 4)),
    }


@pytest.mark.parametrize("fmt", ALL_FORMATS, ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("name", ["one.safetensors", "folder"])
def test_every_format_grid_and_phase(fmt, name, tmp_path):
    tensors = assorted(fmt)
    bt.save(tensors, tmp_path / name, max_shard_size=3000)
    loaded = bt.load(tmp_path / name)
    assert (loaded.convention, loaded.config) == ("blocktensor", None)
    assert_same_tensors(loaded, tensors)
    assert (name == "folder") == (tmp_path / name / "model.safetensors.index.json").exists()
    bt.save(loaded, tmp_path / f"again {name}", max_shard_size=3000)
    if name == "folder":
        assert contents(tmp_path / name) == contents(tmp_path / f"again {name}")


@settings(max_examples=60)
@given(st.sampled_from(ALL_FORMATS), st.lists(st.integers(0, 70), min_size=4, max_size=4), st.booleans())
def test_any_window(tmp_path_factory, fmt, edges, is_transposed):
    q = bt.quantize(varied(70, 70), fmt, block_size=(3, 16))[slice(*sorted(edges[:2])), slice(*sorted(edges[2:]))]
    tensors, path = {"q": q.t() if is_transposed else q}, tmp_path_factory.mktemp("window")
    bt.save(tensors, path)
    assert_same_tensors(bt.load(path), tensors)


def test_dense_tensors_of_every_type(tmp_path):
    data = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    tensors = {name: data.clone().view(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"strided": torch.randn(4, 5).t(), "scalar": torch.tensor(2.0), "empty": torch.ones(0, 3)}
    tensors |= {"négatif": torch._neg_view(torch.ones(2)), "parameter": torch.nn.Parameter(torch.ones(2))}
    bt.save(tensors, tmp_path / "a.safetensors")
    for loaded in (bt.load(tmp_path / "a.safetensors"), load_file(tmp_path / "a.safetensors")):
        assert {name: (each.dtype, each.tolist()) for name, each in loaded.items()} == {
            name: (each.dtype, each.tolist()) for name, each in tensors.items()
        }


def test_tied_tensors_are_stored_once(tmp_path):
    q, dense = bt.quantize(varied(64, 64), "nvfp4"), torch.randn(3)
    tensors = {"lm_head.weight": q.detach(), "embed.weight": q, "a": dense, "b": dense.view(3), "part": dense[:2]}
    bt.save(tensors, tmp_path, max_shard_size=1)
    loaded = bt.load(tmp_path)
    assert_same_tensors(loaded, tensors)
    assert loaded["lm_head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    bt.save(loaded, again := tmp_path / "again", max_shard_size=1)
    for folder in (tmp_path, again):
        listed = json.loads(run("inspect", folder, "--json"))["tensors"]
        ties = {each["name"]: each["tied_to"] for each in listed if each["tied_to"]}
        assert ties == {"lm_head.weight": "embed.weight", "b": "a"}
    stored = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert {name.partition(":")[0] for name in stored} == {"embed.weight", "a", "part"}


def test_tensors_are_mapped_and_writes_do_not_reach_the_file(tmp_path):
    bt.save({"q": bt.quantize(varied(64, 64), "mxfp4")}, tmp_path)
    before, q = contents(tmp_path), bt.load(tmp_path)["q"]
    assert is_mapped(q.codes)
    q.zero_()
    assert not q.any()
    assert bt.load(tmp_path)["q"].any()
    assert contents(tmp_path) == before


def test_tensors_beyond_the_memory_budget_wait_on_disk(tmp_path, monkeypatch):
    tensors = assorted("int4") | {"dense": torch.randn(50, 3).t(), "scalar": torch.tensor(1.5)}
    bt.save(tensors, tmp_path / "a")
    monkeypatch.setattr(sink, "MEMORY_BUDGET", 0)
    bt.save(tensors, tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.slow
def test_a_users_format_needs_no_registration_but_may_not_borrow_a_name(tmp_path, monkeypatch):
    q = bt.quantize(varied(4, 64), CUSTOM[0])
    bt.save({"q": q}, tmp_path)
    script = f"import blocktensor as bt; print(bt.load({str(tmp_path)!r})['q'].tolist())"
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == q.tolist()
    monkeypatch.setitem(bt._formats.registry._FORMATS, CUSTOM[0].name, bt.formats()["mxfp4"])
    with pytest.raises(ValueError, match=r"model\.safetensors: .* 'affine4' belongs to another format"):
        bt.load(tmp_path)


def version_1_tensors():
    """What tests/data/checkpoint_v1.safetensors holds. The values are exact in every format."""
    values = (torch.arange(4 * 40).view(4, 40) % 7 - 3.0) * torch.tensor([1.0, 2, 4, 8])[:, None]
    nvfp4 = rebuilt(
        bt.quantize(values, "nvfp4"), outer_scale=0.25, outer_divisor=112.0, scale=torch.full((4, 3), 0x7E).byte()
    )
    return {
        "mxfp4": bt.quantize(values.bfloat16(), "mxfp4")[1:, 5:],
        "nvfp4": nvfp4,
        "tied": nvfp4,
        "int4": bt.quantize(values, "int4", block_size=16).t(),
        "custom": bt.quantize(values.half(), CUSTOM[0]),
        "scalar": bt.quantize(values, "mxfp6_e2m3")[3, 0],
        "dense": values[0],
    }


def test_version_1_still_opens():
    loaded = bt.load(ROOT / "tests/data/checkpoint_v1.safetensors")
    assert_same_tensors(loaded, version_1_tensors())
    assert loaded["mxfp4"][0, :3].tolist() == [0, 2, 4]
    assert (loaded["mxfp4"].phase, loaded["int4"].block_size, float(loaded["scalar"])) == ((0, 5), (16, 1), -16)


def version_2_tensors():
    """What tests/data/checkpoint_v2.safetensors holds, and pickle_v2.pt beside the values."""
    codes, numbers = (torch.arange(2 * 150) * 37).byte().view(2, 150), torch.arange(20, dtype=torch.uint8).view(2, 10)
    outer = torch.tensor([[0.5, 2], [-1, 0.25]]).half()
    outers = {"outer_scale": outer, "outer_offset": -outer}
    table = bt.Format("two_bit_table", [-1, 0.1, 0.25, 3], 60, torch.float32, "absmax")
    return {
        "q4_k": bt.from_parts(codes, numbers, "q4_k", shape=(2, 300), offset=numbers + 40, **outers)[:, 5:],
        "q2_k": bt.from_parts(codes[:, :40], numbers % 16, "q2_k", shape=(2, 160), offset=numbers // 2).t(),
        "iq4_xs": bt.from_parts(codes, numbers.char() - 9, "iq4_xs", shape=(2, 300), outer_scale=outer),
        "q4_1": bt.from_parts(codes, numbers.half(), "q4_1", shape=(2, 300), offset=-numbers.half()),
        "table": bt.from_parts(codes, numbers.float(), table, shape=(2, 600)),
    }


def test_version_2_still_opens():
    loaded = bt.load(ROOT / "tests/data/checkpoint_v2.safetensors")
    assert_same_tensors(loaded, version_2_tensors())
    assert (float(loaded["q4_k"][0, 28]), float(loaded["iq4_xs"][0, 0])) == (5 * 0.5 - 41 * 0.5, -127 * -9 * 0.5)
    stored = torch.load(ROOT / "tests/data/pickle_v2.pt", weights_only=True)
    assert_same_tensors({name: q for name, (q, _) in stored.items()}, version_2_tensors())
    for q, values in stored.values():
        assert_same_bits(q, values)


def test_only_the_formats_that_need_version_2_get_it(fmt, tmp_path):
    q = bt.quantize(varied(2, 64), fmt)
    bt.save({"w": q}, tmp_path / "a.safetensors")
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        version = json.loads(file.metadata()["blocktensor"])["version"]
    is_new = fmt.endswith(("_k", "_1")) or fmt in ("iq4_nl", "iq4_xs", "nf4", "bnb_fp4")
    assert version == q.__reduce_ex__(2)[1][0] == 1 + is_new


def test_the_specification_is_enough_to_decode_a_file(tmp_path):
    """Follows docs/file-format.md, with none of the package's code."""
    q = bt.quantize(varied(5, 70), "mxfp4")[:, 9:].t()
    bt.save({"w": q}, tmp_path / "a.safetensors")
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        header = json.loads(file.metadata()["blocktensor"])
        name, codes, scale = (file.get_tensor(key) for key in ("w", "w:codes", "w:scale"))
    layout = header["layouts"][header["tensors"]["w"]]
    assert (header["version"], bytes(name.tolist()), layout["format"]["element"]) == (1, b"w", "e2m1")
    dim = layout["packed_dim"]
    places = torch.arange(layout["shape"][dim])
    nibbles = codes[:, places // 2].long() >> (4 * (places % 2)) & 15
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * (1 - 2 * (nibbles >> 3))
    blocks = (places + layout["phase"][dim]) // layout["block_size"][dim]
    assert_same_bits((values * torch.exp2(scale[:, blocks] - 127.0)).movedim(-1, dim), q)


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ([torch.ones(1)], {}, TypeError, "got a list; pass a mapping"),
        ({"a": 1}, {}, TypeError, "'a' holds a int"),
        ({"a": torch.ones(1).to_sparse()}, {}, TypeError, "neither a plain dense tensor"),
        ({"a": torch.ones(1, device="meta")}, {}, ValueError, "meta device"),
        ({"a": torch.ones(1, dtype=torch.complex128)}, {}, ValueError, "cannot hold 'a', of type complex128"),
        ({"a": bt.quantize(torch.ones(1), "fp8"), "a:scale": torch.ones(1)}, {}, ValueError, "needed for a part"),
        ({}, {"convention": "awq"}, ValueError, "cannot write the convention 'awq'; use blocktensor, "),
        ({}, {"max_shard_size": "5GB"}, ValueError, "max_shard_size is '5GB'"),
        ({}, {"requantize": "fp3"}, ValueError, "unknown format 'fp3'"),
        ({}, {"config": "config.json"}, TypeError, "config is a str"),
    ],
)
def test_bad_arguments_write_nothing(tensors, options, error, message, tmp_path):
    with pytest.raises(error, match=f"^save: .*{message}"):
        bt.save(tensors, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
