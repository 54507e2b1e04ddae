"""Loading a full state dict into a sharded model, as FSDP2's users do."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import _state_dict_utils
from torch.distributed.checkpoint import state_dict
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import blocktensor as bt

from ..helpers import ALL_FORMATS, assert_same_bits, assert_same_tensors
from ..tiny_models import tiny_model
from .test_dtensor import assert_same_tensor

pytestmark = pytest.mark.xdist_group("ranks")


def model(seed, fmt, block_size=None):
    """On 4 ranks the shards are uneven, even, and in part empty. The last layer stays dense."""
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(70, 150), nn.Linear(150, 72), nn.Linear(72, 2), nn.Linear(2, 3))
    for layer in layers[:3] if fmt else ():
        layer.weight = nn.Parameter(bt.quantize(layer.weight.detach(), fmt, block_size=block_size), False)
    return layers


def sharded(layers, mesh):
    for module in (layers[0], layers):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return layers


def load(target, source, **options):
    settings = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, **options)
    set_model_state_dict(target, source.state_dict() if dist.get_rank() == 0 else {}, options=settings)


def assert_loaded(target, source, x):
    state = get_model_state_dict(target, options=StateDictOptions(full_state_dict=True))
    assert_same_tensors(state, source.state_dict())
    for name, weight in source.state_dict().items():
        if isinstance(weight, bt.BlockTensor):
            assert_same_tensor(state[name], weight)
    with torch.no_grad():
        torch.testing.assert_close(target(x), source(x))


def loads(mesh, fmt, block_size):
    warnings.simplefilter("error", bt.GridWarning)
    target, x = sharded(model(0, fmt, block_size), mesh), torch.randn(3, 70)
    for seed in (1, 2):  # before and after a forward pass
        source = model(seed, fmt, block_size)
        load(target, source)
        assert_loaded(target, source, x)


@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
@pytest.mark.covering(record=["mxfp4", "affine4"])
def test_every_format_arrives_bit_for_bit(ranks, record):
    ranks.run(loads, "4", record, None)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4"])
@pytest.mark.covering(name=["nvfp4"])
def test_shards_that_cut_blocks(ranks, name):
    ranks.run(loads, "4", name, (16, 16))


def other_models(mesh):
    warnings.simplefilter("error", bt.GridWarning)
    source, x = model(1, "nvfp4", (16, 16)), torch.randn(3, 70)
    with torch.device("meta"):
        blank = model(0, None).requires_grad_(False)
    hybrid = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("replicate", "shard"))
    for target, options in (
        (sharded(blank, mesh), {}),
        (sharded(model(0, "nvfp4").to("meta"), mesh), {}),
        (sharded(model(0, "nvfp4").to("meta"), mesh).to_empty(device="cpu"), {}),
        (sharded(model(0, "nvfp4"), mesh), {"cpu_offload": True, "strict": False}),
        (sharded(model(0, "nvfp4"), hybrid), {}),
        (model(0, "nvfp4"), {}),
    ):
        load(target, source, **options)
        assert_loaded(target, source, x)
    dense = sharded(model(0, None), mesh)
    load(dense, source)
    assert_same_bits(dense[0].weight.full_tensor(), source[0].weight)


def test_models_on_meta_on_other_grids_and_on_other_meshes(ranks):
    ranks.run(other_models, "4")


def missing_key(mesh):
    source, target = model(1, "mxfp4"), sharded(model(0, "mxfp4"), mesh)
    del source[1].weight
    with pytest.raises(RuntimeError, match=r'Missing key\(s\) in state_dict: "1.weight"\.'):
        load(target, source)
    load(target, source, strict=False)
    assert_same_tensor(target[1].weight.full_tensor(), model(0, "mxfp4")[1].weight)
    assert_same_tensor(target[2].weight.full_tensor(), source[2].weight)


def test_strict_means_what_it_does_for_dense_weights(ranks):
    ranks.run(missing_key, "4")


def beside_stock_ranks(mesh):
    ours = state_dict._broadcast_state_dict
    assert ours.__wrapped__ is _state_dict_utils._broadcast_state_dict
    for stock_ranks in ([0], [1, 2]):
        source, target = model(1, None), sharded(model(0, None), mesh)
        state_dict._broadcast_state_dict = ours.__wrapped__ if dist.get_rank() in stock_ranks else ours
        try:
            load(target, source)
        finally:
            state_dict._broadcast_state_dict = ours
        assert_loaded(target, source, torch.ones(1, 70))


def test_a_dense_state_dict_travels_as_without_blocktensor(ranks):
    ranks.run(beside_stock_ranks, "4")


def tied_model(mesh, folder):
    def llama(factor):
        result = tiny_model("llama")
        for parameter in result.parameters():
            parameter.data *= factor
        bt.quantize_model(result, "nvfp4")
        return result

    source, ids = llama(1), torch.tensor([[5, 17, 99]])
    first, second = (fully_shard(llama(factor), mesh=mesh) for factor in (2, 3))
    load(first, source)
    dcp.save(get_model_state_dict(first), checkpoint_id=folder)
    state = get_model_state_dict(second)
    warnings.simplefilter("ignore", bt.GridWarning)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(second, state)
    for target in (first, second):
        assert target.lm_head.weight is target.model.embed_tokens.weight
        whole = get_model_state_dict(target, options=StateDictOptions(full_state_dict=True))
        assert_same_tensors(whole, source.state_dict())
        with torch.no_grad():
            torch.testing.assert_close(target(ids).logits, source(ids).logits)


def test_a_tied_model_loads_saves_and_loads_again(ranks, tmp_path):
    ranks.run(tied_model, "4", tmp_path)
