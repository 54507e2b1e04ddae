"""Converted models under DDP and FSDP2, against one process."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import blocktensor as bt
from blocktensor import train

from ..helpers import relative_error
from ..tiny_models import tiny_model
from .test_recipes import NAMES, without_noise

pytestmark = pytest.mark.xdist_group("ranks")


def layers(recipe):
    """On three or four ranks, shards cut blocks. Some start inside a byte, and the last layer leaves one empty."""
    torch.manual_seed(0)
    return train.convert(nn.Sequential(nn.Linear(70, 141), nn.Tanh(), Conv1D(45, 141), nn.Linear(45, 2)), recipe)


def summed(out):
    return out.float().square().sum()


def follows_one_process(mesh, model, single, inputs, loss=lambda model, x: summed(model(x)), tolerance=1e-5):
    """Two steps, since FSDP2 fills the same tensors again in the second."""
    for _ in range(2):
        own = loss(model, inputs[mesh.get_rank()])
        own.backward()
        losses = [loss(single, x) for x in inputs[: mesh.size()]]
        sum(losses).backward()
        torch.testing.assert_close(own, losses[mesh.get_rank()], rtol=1e-6, atol=0)
        with torch.no_grad():
            for mine, theirs in zip(model.parameters(), single.parameters(), strict=True):
                gradient = mine.grad.full_tensor() if hasattr(mine, "full_tensor") else mine.grad
                assert relative_error(gradient, theirs.grad / mesh.size()) < tolerance
                mine -= 0.01 * mine.grad.sign()
                theirs.copy_(mine.full_tensor() if hasattr(mine, "full_tensor") else mine)
                mine.grad = theirs.grad = None


def replicated(mesh):
    single = layers(without_noise("nvfp4"))
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(single), process_group=mesh.get_group())
    follows_one_process(mesh, model, single, torch.randn(4, 19, 70))


def test_ddp(ranks):
    ranks.run(replicated, "2")


def shard(model, mesh, **options):
    """Returns the model, and the names of the types of the weights that its first layer sees."""
    seen = set()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    model[0].register_forward_pre_hook(lambda module, args: seen.add(type(module.weight).__name__))
    return model, seen


def sharded(mesh, recipe, options, gathered_type):
    single = layers(recipe)
    model, seen = shard(copy.deepcopy(single), mesh, **options)
    follows_one_process(mesh, model, single, torch.randn(4, 19, 70))
    assert seen == {gathered_type}
    assert {type(each.to_local()) for each in model.state_dict().values()} == {torch.Tensor}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mesh", ["3", "4"])
@pytest.mark.covering
def test_fsdp_gathers_what_one_process_would_quantize(ranks, name, mesh):
    ranks.run(sharded, mesh, without_noise(name), {}, "GatheredWeight")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [(without_noise("int8"), {"reshard_after_forward": 2}), (replace(without_noise("int8"), forward=(None, None)), {})],
    ids=["resharded to fewer ranks", "a dense operand"],
)
def test_other_weights_travel_dense_with_the_same_results(ranks, recipe, options):
    ranks.run(sharded, "4", recipe, options, "Parameter")


def bytes_gathered(mesh, name):
    layer = fully_shard(train.convert(nn.Linear(256, 200, bias=False), name), mesh=mesh)
    with mock.patch.object(dist, "all_gather_single", wraps=dist.all_gather_single) as gather:
        layer.unshard()
    assert type(layer.weight).__name__ == "GatheredWeight"
    return max((call.args[0] if call.args else call.kwargs["output_tensor"]).nbytes for call in gather.call_args_list)


@pytest.mark.parametrize(("name", "bits"), [("nvfp4", 4), ("fp8", 8), ("int8", 8), ("mxfp8", 16.5)])
def test_the_bits_that_travel_for_a_weight(ranks, name, bits):
    assert bits <= ranks.run(bytes_gathered, "2", name) * 8 / (256 * 200) < 1.03 * bits


def used_outside_its_layer(mesh):
    single = layers("fp8")
    model, _ = shard(copy.deepcopy(single), mesh)
    model[2].unshard()
    assert torch.equal(model[2].weight * 1, bt.quantize(single[2].weight, "fp8_block").dequantize())
    with torch.no_grad(), pytest.raises(TypeError, match="has gathered this weight quantized"):
        model[2].weight.zero_()
    freed = model[2].weight
    model[2].reshard()
    assert torch.equal(torch.zeros_like(freed), torch.zeros(141, 45))
    with pytest.raises(RuntimeError, match="storage"):
        freed * 1
    with pytest.raises(ValueError, match="already gathers its weight for another recipe"):
        train.convert(model, "int8")[2](torch.ones(141))
    single[0].weight = nn.Parameter(distribute_tensor(single[0].weight.detach(), mesh, [Shard(0)]))
    with pytest.raises(TypeError, match="cannot multiply a DTensor"):
        single(torch.ones(70))


def test_a_gathered_weight_outside_its_layer(ranks):
    ranks.run(used_outside_its_layer, "2")


def mixed_and_recomputed(mesh):
    single = layers("mxfp8")
    model, _ = shard(copy.deepcopy(single), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    def loss(model, x):
        return summed(checkpoint(model, x, use_reentrant=False))

    follows_one_process(mesh, model, single.bfloat16(), torch.randn(4, 19, 70).bfloat16(), loss, 0.01)


def test_fsdp_with_bfloat16_and_checkpointing(ranks):
    ranks.run(mixed_and_recomputed, "3")


def compiled(mesh, name):
    single = layers(name)
    model, _ = shard(copy.deepcopy(single), mesh)
    for index in (0, 2):
        model[index].forward = torch.compile(model[index].forward, backend="aot_eager", fullgraph=True)
    follows_one_process(mesh, model, single, torch.randn(4, 19, 70))


@pytest.mark.slow
def test_fsdp_with_compiled_layers(ranks):
    ranks.run(compiled, "2", "mxfp8")


def with_experts(mesh, kind, name):
    single = train.convert(tiny_model(kind), without_noise(name))
    model = copy.deepcopy(single)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    follows_one_process(mesh, model, single, torch.randint(256, (4, 1, 20)), lambda model, x: model(x, labels=x).loss)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [("gpt_oss", "mxfp8"), ("llama", "int8")])
def test_fsdp_with_experts_and_tied_weights(ranks, kind, name):
    ranks.run(with_experts, "3", kind, name)
