"""A model in act-order trains under LoRA, is quantized again, and runs in parallel."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard

import blocktensor as bt
from blocktensor._checkpoint.reader import open_model
from blocktensor._models.hf import loading
from blocktensor._models.weights import parameter_bytes
from blocktensor._tensor import act_order

from ..checkpoints import packers
from ..checkpoints.test_conventions import dense_twin
from ..helpers import ROOT, assert_same_bits, assert_same_tensors, failure, run
from ..tiny_models import logits
from .test_fine_tuning import IDS, with_adapter

on_ranks = pytest.mark.xdist_group("ranks")
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A folder with the checkpoint, and with the dense model of the same values in `twin`."""
    folder = tmp_path_factory.mktemp("act_order")
    values = packers.model(folder, desc_act=True, sym=False)
    dense_twin(folder, dict(bt.load(folder)) | values)
    return folder


def test_lora(checkpoint, monkeypatch):
    monkeypatch.delattr(act_order, "_unsorted")
    models = [with_adapter(bt.load_model(path)) for path in (checkpoint, checkpoint / "twin")]
    for each in models:
        each(IDS, labels=IDS).loss.backward()
    ours, theirs = ({name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in models)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)

    monkeypatch.undo()
    with pytest.warns(UserWarning, match="rounding the merged weights"):
        merged = bt.merge_lora(models[0], requantize=True).get_parameter(DOWN)
    exact = bt.merge_lora(models[1]).get_parameter(DOWN)
    assert merged.nbytes < 0.2 * exact.nbytes
    assert (merged - exact).norm() < 0.1 * exact.norm()


def test_it_is_quantized_again_as_its_dense_values_are(checkpoint, tmp_path):
    models = [bt.load_model(path) for path in (checkpoint, checkpoint / "twin")]
    for each in models:
        bt.quantize_model(each, "q8_0")
    assert_same_tensors(*(each.state_dict() for each in models))
    run("quantize", checkpoint, tmp_path, "--format", "q8_0")
    assert_same_tensors(bt.load(tmp_path), models[0].state_dict())


@pytest.mark.slow
def test_eval_and_calibration(checkpoint):
    options = ("--text", ROOT / "LICENSE", "--calibration", ROOT / "LICENSE", "--format", "q8_0", "--json")
    assert "q8_0" in run("eval", checkpoint, *options)


def test_generation_uses_the_sorted_codes(checkpoint, monkeypatch):
    monkeypatch.delattr(act_order, "_unsorted")
    for options in ((), ("--activations", "q8_0")):
        assert "tokens after" in run("generate", checkpoint, "--max-new-tokens", "2", *options)


def test_only_files_with_act_order_need_version_2(checkpoint, tmp_path):
    weight = bt.load(checkpoint)[DOWN]
    for version, tensors in ((1, {"a": weight[:, :8]}), (2, {"a": weight, "b": weight[3:9].T, "tied": weight})):
        bt.save(tensors, path := tmp_path / f"{version}.safetensors")
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        assert json.loads(metadata["blocktensor"])["version"] == version
        for name, again in bt.load(path).items():
            assert_same_bits(again, tensors[name])
            assert again.nbytes == tensors[name].nbytes
    save_file(load_file(path) | {"a:order": torch.zeros(256).int()}, bad := tmp_path / "bad.safetensors", metadata)
    with pytest.raises(ValueError, match="'a:order': its column order is not a permutation"):
        bt.load(bad)["a"]


def test_shard_and_merge(checkpoint, tmp_path):
    run("shard", checkpoint, tmp_path / "ranks", "--ranks", 3)
    run("merge", tmp_path / "ranks", tmp_path / "whole")
    whole = bt.load(checkpoint)
    assert_same_tensors(bt.load(tmp_path / "whole"), whole)
    share = bt.load(tmp_path / "ranks/rank-00001-of-00003.safetensors")[DOWN]
    assert_same_bits(share, whole[DOWN][43:86])
    assert share.nbytes < 0.4 * whole[DOWN].nbytes


def in_parallel(mesh, folder, shards):
    whole = bt.load_model(folder)
    for model in (bt.parallelize(bt.load_model(folder), mesh), loading.rank_from(open_model(shards), mesh)):
        torch.testing.assert_close(logits(model), logits(whole), rtol=1e-4, atol=1e-4)
        assert (
            parameter_bytes(model.model.layers[0].mlp) < 1.2 * parameter_bytes(whole.model.layers[0].mlp) / mesh.size()
        )
        assert_same_bits(model.get_parameter(DOWN).full_tensor(), whole.get_parameter(DOWN))
        inputs = torch.randn(1, 5, 128, requires_grad=True)
        gradients = (
            torch.autograd.grad(each.model.layers[0].mlp(inputs).square().sum(), inputs) for each in (model, whole)
        )
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@on_ranks
@pytest.mark.parametrize("mesh", ["2", "3"])
@pytest.mark.covering(mesh=["3"])
def test_parallel(ranks, checkpoint, mesh, tmp_path):
    run("shard", checkpoint, tmp_path, "--ranks", mesh)
    ranks.run(in_parallel, mesh, checkpoint, tmp_path)


def refused(mesh, folder):
    with pytest.raises(ValueError, match=r"parallelize: the experts of .* are in act-order"):
        bt.parallelize(bt.load_model(folder), mesh)
    attention = bt.load_model(folder).model.layers[0].self_attn
    with pytest.raises(TypeError, match="fully_shard: an act-order weight would take several times"):
        fully_shard(attention.q_proj, mesh=mesh)
    layers = torch.nn.Sequential(attention.k_proj, torch.nn.Linear(128, 4))
    expected = layers(torch.ones(128))
    fully_shard(layers, mesh=mesh, ignored_params={attention.k_proj.weight})
    assert_same_bits(layers(torch.ones(128)), expected)


@on_ranks
@pytest.mark.slow
def test_experts_and_fsdp_are_refused(ranks, tmp_path):
    packers.model(tmp_path, kind="wide_moe", desc_act=True)
    assert "are in act-order, so their inputs cannot be sharded" in failure(
        "shard", tmp_path, tmp_path / "a", "--ranks", 2
    )
    ranks.run(refused, "2", tmp_path)
