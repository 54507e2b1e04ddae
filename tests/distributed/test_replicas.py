"""DistributedDataParallel around a model with frozen quantized weights, as LoRA has."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..helpers import assert_same_tensors
from ..tensor.test_act_order import make as in_act_order
from .test_state_dict import model

pytestmark = pytest.mark.xdist_group("ranks")


def replicates(mesh, fmt):
    def replica(seed):
        layers = model(seed, fmt)
        layers.register_buffer("table", layers[0].weight.detach()[:3].clone())
        layers[1].weight = torch.nn.Parameter(in_act_order(72, 150)[0], requires_grad=False)
        return layers

    own, first, x = replica(dist.get_rank()), replica(0), torch.randn(4, 3, 70)
    wrapped = DistributedDataParallel(own)
    wrapped(x[dist.get_rank()]).sum().backward()
    (first(x).sum() / 4).backward()
    assert_same_tensors(own.state_dict(), first.state_dict())
    torch.testing.assert_close(own[0].bias.grad, first[0].bias.grad)


@pytest.mark.parametrize("name", ["int4_sym", "q4_k"])
def test_every_rank_gets_the_bits_of_the_first(ranks, name):
    ranks.run(replicates, "4", name)
