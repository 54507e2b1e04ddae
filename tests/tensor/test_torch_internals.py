"""What the package relies on in torch's private names."""

import importlib.util
import inspect
import re
import subprocess
import sys
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import blocktensor as bt
from blocktensor import _torch

from ..helpers import ROOT

aten = torch.ops.aten

FOR_SPEED = [
    "_C._is_any_autocast_enabled",
    "_C._is_tracing",
    "_C._any_requires_grad",
    "_C._dynamo.guards._empty_strided_cpu",
    "_grouped_mm",
]
WITHOUT_PUBLIC_FORM = ["_C._are_functorch_transforms_active", "autograd.forward_ad._current_level"]


def imported_without(path):
    """A new copy of `_torch`, imported while torch lacks a name. Torch gets the name back, since it uses it itself."""
    owner, _, name = path.rpartition(".")
    spec = importlib.util.spec_from_file_location("copy_of_torch_names", _torch.__file__)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(attrgetter(owner)(torch) if owner else torch, name)
        spec.loader.exec_module(module)
    return module


@pytest.fixture(params=[None, *FOR_SPEED])
def names(request):
    """The module `_torch` as it is, and with each of its fallbacks."""
    return _torch if request.param is None else imported_without(request.param)


def test_private_names_stay_in_one_module():
    private = re.compile(
        r"(?<![\w.])(torch|transformers)(\.\w+)*\._(?!_)\w+|from (torch|transformers)\S* import .*\b_\w+"
    )
    found = {
        (path.name, match[0])
        for path in (ROOT / "src").rglob("*.py")
        if path.name not in ("_torch.py", "internals.py")
        for match in private.finditer(path.read_text())
    }
    assert found == {
        ("core.py", "torch._C"),  # Dynamo recognizes that context manager only when it is spelled out.
        ("frames.py", "torch._utils"),  # This is only the name of a module whose frames are skipped.
    }


def test_torch_exports_its_thread_pool():
    assert _torch.parallel_for_address()


def test_a_view_of_a_wrapper_shares_its_storage():
    q = bt.quantize(torch.ones(4, 64), "mxfp4")
    view = q[1:, 3:]
    assert (view.stride(), view.storage_offset(), view._base is q) == ((64, 1), 67, True)
    assert view.untyped_storage() is q.untyped_storage()
    assert _torch.is_wrapper(view)
    assert not _torch.is_wrapper(torch.nn.Parameter(torch.ones(1)))


def test_modes_are_noticed(names):
    assert names.in_plain_eager_mode()
    assert not names.is_any_autocast_enabled()
    with FakeTensorMode():
        assert names.in_dispatch_mode()
    with torch.autograd.forward_ad.dual_level():
        assert not names.in_plain_eager_mode()
    with torch.autocast("cpu"):
        assert names.is_any_autocast_enabled()
    assert torch.vmap(lambda x: x * names.in_plain_eager_mode())(torch.ones(1)) == 0


def test_gradients_are_noticed(names):
    plain, q = torch.ones(32), bt.quantize(torch.ones(32), "mxfp4")
    assert names.may_skip_dispatch(plain, q, None)
    assert not names.may_skip_dispatch(plain, q.requires_grad_(), None)
    with torch.no_grad():
        assert names.may_skip_dispatch(plain, q, None)


def test_allocating_past_the_dispatcher(names):
    with torch.device("meta"):
        tensor = names.empty_strided_cpu((2, 3), (1, 2), torch.bfloat16)
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu) == ((2, 3), (1, 2), torch.bfloat16, True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_is_noticed(names):
    seen = []
    torch.jit.trace(lambda x: (seen.append(names.in_plain_eager_mode()), x + 1)[1], torch.ones(1), check_trace=False)
    assert seen == [False]


def test_the_public_grouped_product_is_known(names):
    assert torch.nn.functional.grouped_mm in names.GROUPED_PRODUCTS


@pytest.mark.parametrize("path", [*FOR_SPEED, *WITHOUT_PUBLIC_FORM])
def test_this_torch_needs_no_fallback(path):
    assert attrgetter(path)(torch) is not None


@pytest.mark.parametrize("path", WITHOUT_PUBLIC_FORM)
def test_no_call_skips_the_dispatcher_if_a_transform_could_go_unnoticed(path, monkeypatch):
    names = imported_without(path)
    monkeypatch.delattr(torch.autograd.forward_ad, "_current_level")
    assert not names.in_plain_eager_mode()
    assert not names.may_skip_dispatch(torch.ones(1))


@pytest.mark.parametrize("hidden", [FOR_SPEED, pytest.param(WITHOUT_PUBLIC_FORM, marks=pytest.mark.slow)])
def test_the_package_works_without_the_names_that_buy_speed(hidden):
    script = f"""
import torch, pytest
with pytest.MonkeyPatch.context() as patch:
    for path in {hidden}:
        patch.delattr("torch." + path)
    import blocktensor as bt
q, x = bt.quantize(torch.randn(8, 64), "mxfp4"), torch.randn(3, 64)
for _ in range(2):  # The second call finds the plan of the first.
    torch.testing.assert_close(torch.nn.functional.linear(x, q), x @ q.dequantize().T)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "path", ["_C.DisableTorchFunctionSubclass", "_C._DisableTorchDispatch", "_C._len_torch_dispatch_stack"]
)
def test_the_import_names_what_correctness_needs(path):
    with pytest.raises(ImportError, match=f"blocktensor needs torch.{path}, which torch .* lacks; upgrade"):
        imported_without(path)


def dtensor_class(**methods):
    """Stands in for the DTensor of a torch that has only these methods."""
    cls = type("DTensor", (SimpleNamespace,), {"__tensor_flatten__": lambda self: "flat", **methods})
    _torch.key_dtensor_caches_by_shards(bt.BlockTensor, SimpleNamespace(DTensor=cls))
    return lambda shard: cls(_local_tensor=shard)


def test_the_cache_key_of_a_dtensor_holds_its_quantized_shard():
    dtensor, q = dtensor_class(_stable_hash_for_caching=lambda self: "spec"), bt.quantize(torch.ones(64), "mxfp4")
    assert dtensor(torch.ones(32))._stable_hash_for_caching() == "spec"
    assert len({dtensor(q[start : start + 32].clone())._stable_hash_for_caching() for start in (0, 8)}) == 2


def test_compiling_a_dtensor_raises_if_its_cache_key_is_gone(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("3.0.0"))
    dtensor, q = dtensor_class(), bt.quantize(torch.ones(64), "mxfp4")
    assert dtensor(torch.ones(32)).__tensor_flatten__() == "flat"
    with pytest.raises(RuntimeError, match=r"no DTensor\._stable_hash_for_caching.*force_disable_caches"):
        dtensor(q).__tensor_flatten__()
    with torch.compiler.config.patch(force_disable_caches=True):
        assert dtensor(q).__tensor_flatten__() == "flat"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch pickles a DTensor for its cache key")
def test_the_cache_key_of_the_real_dtensor_is_wrapped():
    from torch.distributed.tensor import DTensor

    assert DTensor._stable_hash_for_caching.__module__ == _torch.__name__


def test_the_steps_of_a_redistribution_are_wrapped():
    from torch.distributed.tensor import Shard

    shared = ["self", "local_tensor", "mesh", "mesh_dim", "current_logical_shape"]
    for method, more in ((Shard._to_replicate_tensor, []), (Shard._to_new_shard_dim, ["new_shard_dim"])):
        assert method.__code__.co_filename == _torch.__file__
        assert list(inspect.signature(method).parameters) == shared + more


def test_the_functional_sums_are_recognized():
    ops = torch.ops._c10d_functional
    funcs = (ops.all_reduce, ops.reduce_scatter_tensor, ops.wait_tensor, torch.add)
    assert [*map(_torch.functional_sum, funcs)] == ["all_reduce", "reduce_scatter", None, None]


def test_forward_hooks_are_found():
    module, hooks = torch.nn.ReLU(), [lambda *args: None for _ in range(4)]
    everywhere = torch.nn.modules.module
    with (
        everywhere.register_module_forward_pre_hook(hooks[0]),
        everywhere.register_module_forward_hook(hooks[1]),
        module.register_forward_pre_hook(hooks[2]),
        module.register_forward_hook(hooks[3]),
    ):
        assert _torch.forward_hooks(module) == hooks
    assert _torch.forward_hooks(module) == []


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


def test_the_version_counts_writes():
    tensor = torch.ones(2)
    assert _torch.version_of(tensor) + 1 == _torch.version_of(tensor.mul_(2))
