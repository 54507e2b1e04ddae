"""bitsandbytes checkpoints open to the values that the library gives."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_tensors, run, varied
from ..tiny_models import logits, save_tiny_model
from . import packers
from .foreign import PROJECTIONS
from .packers import eight_bits, four_bits
from .test_bad_files import assert_refused
from .test_conventions import dense_twin
from .test_defaults import assert_loads_alike_under_any_default

SETTINGS = {"quant_method": "bitsandbytes", "load_in_4bit": True}
STATE = "weight.quant_state.bitsandbytes__nf4"
# A shape, the file's block, and ours. The last three have blocks that run on into the next row.
GRIDS = [((160, 128), 64, 64), ((2, 3, 64), 32, 32), ((101, 176), 64, 16), ((9, 32), 128, 32), ((7, 33), 64, 1)]


def loaded(folder, tensors, settings=SETTINGS):
    packers.write(folder, {"a": tensors}, settings)
    (weight,) = bt.load(folder).values()
    return weight


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("shape", "block", "ours"), GRIDS)
@pytest.mark.covering
def test_four_bits(kind, is_nested, shape, block, ours, tmp_path):
    tensors, values = four_bits(shape, kind, block, is_nested)
    weight = loaded(tmp_path, tensors)
    assert (weight.format.name, weight.block_size[-1]) == ({"nf4": "nf4", "fp4": "bnb_fp4"}[kind], ours)
    # The library's own tables differ in the sign of FP4's code 8, which is a zero.
    assert_same_bits(weight, values, signed_zeros=kind == "nf4")


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, torch.float32])
def test_other_storage_types_in_a_bare_file(storage, tmp_path):
    tensors, values = four_bits((8, 64), is_nested=True, storage=storage, dtype="bfloat16")
    assert_same_bits(loaded(tmp_path, tensors, None), values.bfloat16())
    assert_loads_alike_under_any_default(tmp_path)


def assert_eight_bits(weight, codes, values):
    assert weight.format.name == "int8"
    assert torch.equal(weight.codes.view(torch.int8), codes)
    # The library computes (code * absmax) / 127, and we compute code * (absmax / 127). Each rounds twice.
    torch.testing.assert_close(weight.dequantize(), values, rtol=2**-22, atol=0)


def test_eight_bits(tmp_path):
    tensors, values = eight_bits((40, 96))
    assert_eight_bits(loaded(tmp_path, tensors, {"load_in_8bit": True}), tensors["weight"], values)


@pytest.mark.parametrize(("kind", "pack"), [("gpt2", four_bits), ("llama", four_bits), ("wide_moe", eight_bits)])
@pytest.mark.covering(kind=["gpt2"])
def test_a_model(kind, pack, tmp_path):
    save_tiny_model(tmp_path, kind)
    dense, modules, expected = load_file(tmp_path / "model.safetensors"), {}, {}
    for name in [name for name in dense if name.endswith((*PROJECTIONS, *packers.CONV1D))]:
        oriented = torch.t if kind == "gpt2" else torch.clone
        modules[name.removesuffix(".weight")], values = pack(oriented(dense.pop(name)).shape)
        expected[name] = oriented(values)
    packers.write(tmp_path, modules, SETTINGS, dense)
    model = bt.load_model(tmp_path)
    weights = [each for each in model.parameters() if isinstance(each, bt.BlockTensor)]
    assert sum(each.numel() for each in weights) == sum(each.numel() for each in expected.values())
    torch.testing.assert_close(logits(model), logits(dense_twin(tmp_path, dense | expected)), rtol=1e-3, atol=1e-3)
    assert "tokens after" in run("generate", tmp_path, "--max-new-tokens", "2")
    run("convert", tmp_path, tmp_path / "ours")
    assert_same_tensors(bt.load(tmp_path / "ours"), bt.load(tmp_path))


def with_state(**changes):
    def change(tensors):
        fields = json.loads(bytes(tensors[STATE].tolist())) | changes
        return {STATE: torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)}

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_state(shape=[8, 65]), "has shape [8], but [9] is needed"),
        (with_state(shape=[8, 63]), "has 256 bytes, which do not hold a weight of [8, 63]"),
        (with_state(shape=[1 << 60]), "no file can hold"),
        (with_state(blocksize=0), "'blocksize' is 0"),
        (with_state(quant_type="fp4"), "does not describe a weight in nf4"),
        (with_state(dtype="load"), "not a torch dtype"),
        (with_state(nested_offset=10**400), "not finite float32"),
        (lambda _: {STATE: torch.ones(9, dtype=torch.uint8)}, "JSON is damaged"),
        (lambda _: {STATE: None}, "belongs to no weight"),
        (lambda _: {"weight.nested_quant_map": None}, "which is missing"),
        (lambda _: {"weight.nested_absmax": None}, "has type uint8"),
    ],
)
def test_bad_files(change, cause, tmp_path):
    tensors, _ = four_bits((8, 64), is_nested=True)
    packers.write(tmp_path, {"a": {k: v for k, v in (tensors | change(tensors)).items() if v is not None}}, SETTINGS)
    assert_refused(tmp_path, tmp_path / "model.safetensors", cause)


def test_eight_bits_in_the_tiles_of_old_releases(tmp_path):
    tensors, _ = eight_bits((8, 64))
    packers.write(tmp_path, {"a": tensors | {"weight_format": torch.tensor(2, dtype=torch.uint8)}}, SETTINGS)
    assert_refused(tmp_path, tmp_path / "model.safetensors", "the tiles of a GPU kernel")


@pytest.fixture(scope="module")
def bnb():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # with that package, the import fetches a kernel from the hub
        return pytest.importorskip("bitsandbytes", reason="needs bitsandbytes, which is too heavy for the dev extra")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("shape", "block", "ours"), GRIDS)
def test_four_bits_of_the_library(bnb, kind, is_nested, shape, block, ours, tmp_path):
    options = {"quant_type": kind, "blocksize": block, "compress_statistics": is_nested}
    codes, state = bnb.functional.quantize_4bit(varied(*shape), **options)
    theirs = {"weight": codes} | {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
    assert_same_bits(loaded(tmp_path, theirs), bnb.functional.dequantize_4bit(codes, state), signed_zeros=kind == "nf4")

    packed, values = four_bits(shape, kind, block, is_nested)
    assert {k: (v.dtype, v.ndim) for k, v in packed.items()} == {k: (v.dtype, v.ndim) for k, v in theirs.items()}
    codes = packed.pop("weight")
    state = bnb.functional.QuantState.from_dict(packed, torch.device("cpu"))
    assert_same_bits(bnb.functional.dequantize_4bit(codes, state), values, signed_zeros=kind == "nf4")


@pytest.mark.slow
def test_eight_bits_of_the_library(bnb, tmp_path):
    tensors = bnb.nn.Linear8bitLt(96, 40, bias=False, has_fp16_weights=False).to("cpu").state_dict()
    assert tensors.keys() == eight_bits((40, 96))[0].keys()
    values = bnb.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])
    assert_eight_bits(loaded(tmp_path, tensors), tensors["weight"], values)
