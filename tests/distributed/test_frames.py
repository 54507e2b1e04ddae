"""What is read from torch's stack frames, and that the package's own collectives do without it."""

import inspect
import itertools
import re
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import blocktensor as bt
from blocktensor import distributed as btd
from blocktensor._distributed.hooks import frames
from blocktensor._distributed.redistribution import redistribute

from ..helpers import ROOT, assert_same_parts, varied
from .test_dtensor import assert_same_tensor, placements_of

on_ranks = pytest.mark.xdist_group("ranks")


def test_one_file_inspects_frames():
    inspection = re.compile(r"_getframe|currentframe|inspect\.stack|f_locals|f_back")
    assert [path.name for path in (ROOT / "src").rglob("*.py") if inspection.search(path.read_text())] == ["frames.py"]


def test_the_variables_that_are_read_from_torchs_frames():
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.tensor._redistribute import redistribute_local_tensor

    for function, names in (
        (distribute_tensor, "is_leaf device_mesh placements src_data_rank"),
        (redistribute_local_tensor, "local_tensor current_spec target_spec transform_info optimized_transform_infos"),
        (torch.distributed.scatter, "_ensure_all_tensors_same_dtype"),
        (torch.distributed.all_gather, "_ensure_all_tensors_same_dtype"),
        (torch.distributed.reduce_scatter, "_ensure_all_tensors_same_dtype"),
        (FSDPParam.all_gather_inputs.fget, "self _orig_size fsdp_pre_all_gather"),
    ):
        code = inspect.unwrap(function).__code__
        assert set(names.split()) <= {*code.co_varnames, *code.co_cellvars, *code.co_names}
    assert frames.distribute_tensor_call() is frames.redistribution() is frames.collective_checking_dtypes() is None


def answers(name, call):
    """What the function `name` of `frames` returns during a call, leaving out None."""
    found, stock = [], getattr(frames, name)
    # The spy must pass for one of the package's frames, which the search for the caller skips.
    namespace = {"__name__": frames.__name__, "found": found, "stock": stock}
    spy = eval("lambda: (found.append(stock()), found[-1])[1]", namespace)
    with mock.patch.object(frames, name, spy):
        call()
    return [answer for answer in found if answer is not None]


def stock_calls(mesh):
    q, placements = bt.quantize(varied(3, 95), "mxfp4"), [Shard(1)]
    call = answers("distribute_tensor_call", lambda: distribute_tensor(q, mesh, placements, src_data_rank=1))[0]
    assert call == (mesh, placements, 1)

    shards = distribute_tensor(q, mesh, placements, src_data_rank=None)
    (change,) = answers("redistribution", shards.full_tensor)
    assert change[1:] == (q.shape, mesh, (Shard(1),), (Replicate(),))
    assert change.shard.shape == shards.to_local().shape

    assert set(answers("called_by_distributed", lambda: torch.nn.functional.pad(q, (0, 1)))) == {False}
    padded_by_torch = answers("called_by_distributed", shards.full_tensor)
    assert any(padded_by_torch) or mesh.get_local_rank() == 0  # Only rank 1 has a short shard.


@on_ranks
def test_the_arguments_of_stock_calls_are_found(ranks):
    ranks.run(stock_calls, "2")


def without_frames(mesh):
    def sharded(q, placements):
        return distribute_tensor(q, mesh, placements, src_data_rank=None)

    def blind():
        return mock.patch.multiple(frames, _caller=lambda: None, _enclosing=lambda function: None)

    # The shards are uneven, cut through blocks, and in the second tensor some are empty.
    for q in (bt.quantize(varied(7, 149), "nvfp4", block_size=(4, 16)), bt.quantize(varied(1, 37), "q4_0")):
        for source, target in itertools.product(placements_of(mesh), repeat=2):
            start, expected = sharded(q, source), sharded(q, target).to_local()
            with blind():
                moved = redistribute(start, target)
            assert (moved.placements, moved.to_local().shape) == (target, expected.shape)
            if expected.numel():
                assert_same_parts(moved.to_local(), expected)
        for source in placements_of(mesh):
            start = sharded(q, source)
            with blind():
                assert_same_tensor(btd.aggregate(start), q)
                with btd.rules():
                    narrowed = start[:, 1:]
                assert isinstance(narrowed, DTensor)
                assert_same_parts(btd.aggregate(narrowed), q[:, 1:].clone())


@on_ranks
@pytest.mark.parametrize("mesh", ["3", pytest.param("2x2", marks=pytest.mark.slow)])
def test_our_own_collectives_read_no_frames(ranks, mesh):
    ranks.run(without_frames, mesh)
