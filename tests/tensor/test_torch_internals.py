"""What the package relies on in torch's private names."""

import inspect
import re

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import blocktensor as bt
from blocktensor import _torch

from ..helpers import ROOT

aten = torch.ops.aten


def test_private_names_stay_in_one_module():
    private = re.compile(
        r"(?<![\w.])(torch|transformers)(\.\w+)*\._(?!_)\w+|from (torch|transformers)\S* import .*\b_\w+"
    )
    found = {
        (path.name, match[0])
        for path in (ROOT / "src").rglob("*.py")
        if path.name not in ("_torch.py", "_transformers.py")
        for match in private.finditer(path.read_text())
    }
    assert found == {("core.py", "torch._C")}  # dynamo recognizes that context manager only when it is spelled out


def test_torch_exports_its_thread_pool():
    assert _torch.parallel_for_address()


def test_a_view_of_a_wrapper_shares_its_storage():
    q = bt.quantize(torch.ones(4, 64), "mxfp4")
    view = q[1:, 3:]
    assert (view.stride(), view.storage_offset(), view._base is q) == ((64, 1), 67, True)
    assert view.untyped_storage() is q.untyped_storage()
    assert _torch.is_wrapper(view)
    assert not _torch.is_wrapper(torch.nn.Parameter(torch.ones(1)))


def test_modes_are_noticed():
    assert _torch.in_plain_eager_mode()
    assert not _torch.is_any_autocast_enabled()
    with FakeTensorMode():
        assert _torch.in_dispatch_mode()
    with torch.autograd.forward_ad.dual_level():
        assert not _torch.in_plain_eager_mode()
    with torch.autocast("cpu"):
        assert _torch.is_any_autocast_enabled()
    assert torch.vmap(lambda x: x * _torch.in_plain_eager_mode())(torch.ones(1)) == 0


def test_gradients_are_noticed():
    plain, q = torch.ones(32), bt.quantize(torch.ones(32), "mxfp4")
    assert _torch.may_skip_dispatch(plain, q, None)
    assert not _torch.may_skip_dispatch(plain, q.requires_grad_(), None)
    with torch.no_grad():
        assert _torch.may_skip_dispatch(plain, q, None)


def test_allocating_past_the_dispatcher():
    with torch.device("meta"):
        tensor = _torch.empty_strided_cpu((2, 3), (1, 2), torch.bfloat16)
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu) == ((2, 3), (1, 2), torch.bfloat16, True)


def test_the_variables_that_are_read_from_torchs_frames():
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor._redistribute import redistribute_local_tensor

    for function, names in (
        (distribute_tensor, "is_leaf device_mesh placements src_data_rank"),
        (redistribute_local_tensor, "local_tensor current_spec target_spec transform_info optimized_transform_infos"),
        (torch.distributed.scatter, "_ensure_all_tensors_same_dtype"),
        (torch.distributed.reduce_scatter, "_ensure_all_tensors_same_dtype"),
        (FSDPParam.all_gather_inputs.fget, "self _orig_size fsdp_pre_all_gather"),
    ):
        code = inspect.unwrap(function).__code__
        assert set(names.split()) <= {*code.co_varnames, *code.co_cellvars, *code.co_names}
    assert _torch.distribute_tensor_call() is _torch.redistribution() is _torch.collective_checking_dtypes() is None


def test_the_broadcast_of_a_state_dict_is_wrapped():
    from torch.distributed.checkpoint import state_dict

    wrapper = state_dict._broadcast_state_dict
    ours, stock = (list(inspect.signature(each).parameters) for each in (wrapper.func, wrapper.__wrapped__))
    assert ours[3:] == stock[2:] == ["device", "pg", "strict", "cpu_offload"]


def test_schemas():
    assert _torch.is_composite(aten.linear.default)
    assert not _torch.is_composite(aten.mm.default)
    assert _torch.decomposition(aten.narrow.default)(torch.arange(5), 0, 1, 2).tolist() == [1, 2]
    assert [(spec.name, spec.is_out) for spec in _torch.arguments(aten.add.out) if spec.is_written] == [("out", True)]
    assert (_torch.op_name(aten.max.dim), _torch.return_count(aten.max.dim)) == ("max", 2)
