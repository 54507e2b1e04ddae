"""`train.AdamW` on one process: against torch's AdamW, across backends, and through a state dict."""

import copy
import io
import math

import pytest
import torch
from torch import nn

import blocktensor as bt
from blocktensor import train

from ..helpers import ROOT
from .optimizers import MOMENTS, SHAPES, assert_same, gradient, parameters, run, snapshot

both_widths = pytest.mark.parametrize("bits", [8, 4])


def relative_error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


@both_widths
@pytest.mark.parametrize("options", [{}, {"maximize": True, "eps": 0.1, "betas": (0.5, 0.0), "weight_decay": 0.3}])
def test_the_first_step_is_torchs(bits, options):
    ours, theirs = parameters(), parameters()
    state = run(train.AdamW(ours, lr=0.1, state_bits=bits, **options), [0]).state
    dense = run(torch.optim.AdamW(theirs, lr=0.1, **options), [0]).state
    torch.testing.assert_close(ours, theirs)
    for mine, other in zip(ours, theirs, strict=True):
        for name in MOMENTS:
            moment, exact = state[mine][name], dense[other][name]
            assert isinstance(moment, bt.BlockTensor)
            assert moment.shape == mine.shape
            if mine.numel():
                relative, floor = (1 / 16, 1 / 3000) if bits == 8 else (3 / 4, 1 / 20)
                torch.testing.assert_close(moment.dequantize(), exact, rtol=relative, atol=floor * exact.abs().max())


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.07), (4, 0.6)])
def test_a_run_with_groups_and_a_scheduler_follows_torchs(bits, bound):
    moves = []
    for kind, options in ((train.AdamW, {"state_bits": bits}), (torch.optim.AdamW, {})):
        first, second = parameters([(16, 256), (1000,)])
        groups = [{"params": [first]}, {"params": [second], "weight_decay": 0.5, "eps": 0.5}]
        optimizer = kind(groups, lr=torch.tensor(1e-3), **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-2, 3e-2], total_steps=41)  # it changes betas too
        for step in range(40):
            run(optimizer, [step])
            scheduler.step()
        moves.append(
            [a.detach() - b.detach() for a, b in zip((first, second), parameters([(16, 256), (1000,)]), strict=True)]
        )
    assert max(map(relative_error, *moves)) < bound


@both_widths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernels_give_the_references_bytes(bits, dtype, instruction_set):
    def result():
        optimizer = run(train.AdamW(parameters(dtype=dtype), lr=0.01, state_bits=bits), range(2))
        for parameter in optimizer.param_groups[0]["params"][:5]:
            parameter.grad.view(-1)[[0, 7, 130, 200]] = torch.tensor([math.nan, math.inf, -3e30, 1e-30]).to(dtype)
        optimizer.step()
        return snapshot(run(optimizer, [3]))

    got = result()
    with bt.backend("reference"):
        assert_same(got, result())


@both_widths
def test_threads_share_many_tensors(bits, two_threads):
    shapes = [(70, 300), *[(100,)] * 20, (200, 128), (3, 40)]
    got = snapshot(run(train.AdamW(parameters(shapes), state_bits=bits), range(2)))
    with bt.backend("reference"):
        torch.set_num_threads(1)
        assert_same(got, snapshot(run(train.AdamW(parameters(shapes), state_bits=bits), range(2))))


@both_widths
def test_the_reference_works_in_pieces(bits, small_pieces):
    shapes = [(2, 131), (1, 20, 3, 3)]
    got = snapshot(run(train.AdamW(parameters(shapes), state_bits=bits), range(2)))
    with bt.backend("reference"):
        assert_same(got, snapshot(run(train.AdamW(parameters(shapes), state_bits=bits), range(2))))


@both_widths
def test_moments_decay_at_their_rate_beside_a_steady_peak(bits):
    """With rounding to nearest, a change of 0.1% per step would be undone each time."""
    (parameter,) = parameters([(256, 128)])
    optimizer = train.AdamW([parameter], betas=(0.99, 0.999), state_bits=bits)
    parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    parameter.grad[:, 1:] = 0
    parameter.grad[:, 0] = 0.03
    for _ in range(200):
        optimizer.step()
    first, second = (optimizer.state[parameter][name].dequantize()[:, 1:] for name in MOMENTS)
    assert float(first.mean()) == pytest.approx(0.01 * 0.99**200, rel=0.05)
    assert float(second.mean()) == pytest.approx(0.001 * 0.999**200, rel=0.01)


@both_widths
def test_no_step_is_large_beside_an_outlier(bits):
    (parameter,) = parameters([(8, 128)])
    optimizer = train.AdamW([parameter], lr=1.0, eps=0.0, weight_decay=0.0, state_bits=bits)
    for step in range(100):
        before = parameter.detach().clone()
        parameter.grad = gradient(parameter.shape, step) * torch.logspace(-8, 3, 128)
        optimizer.step()
        assert (parameter - before).abs().max() < 3
        assert optimizer.state[parameter]["exp_avg_sq"].dequantize().min() > 0


def test_small_updates_reach_bfloat16_parameters():
    parameter = nn.Parameter(torch.ones(64, 128, dtype=torch.bfloat16))
    optimizer = train.AdamW([parameter], lr=1e-4, weight_decay=0.0)  # a fortieth of the spacing
    parameter.grad = torch.ones_like(parameter)
    for _ in range(100):
        optimizer.step()
    assert 1 - float(parameter.detach().double().mean()) == pytest.approx(0.01, rel=0.03)


@pytest.mark.parametrize(("bits", "most"), [(8, 8.25), (4, 4.25)])
def test_the_size_of_the_state(bits, most):
    optimizer = run(train.AdamW(parameters([(64, 256), (16, 256, 3, 3), (512, 8)]), state_bits=bits), [0])
    for parameter, state in optimizer.state.items():
        held = sum(each.nbytes for name in MOMENTS for each in state[name]._holder.packed.tensors())
        assert held * 8 / 2 / parameter.numel() <= most * 1.005


@both_widths
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_bad_gradient_spoils_only_what_it_does_in_torch(bits, bad):
    results = []
    for kind, options in ((train.AdamW, {"state_bits": bits}), (torch.optim.AdamW, {})):
        (parameter,) = parameters([(2, 128)])
        optimizer = run(kind([parameter], **options), [0])
        parameter.grad[1, 5] = bad
        optimizer.step()
        run(optimizer, [1, 2])
        results.append(parameter.detach())
    torch.testing.assert_close(*results, rtol=0, atol=4e-3, equal_nan=True)


def test_a_grad_scaler_unscales_and_skips():
    (parameter,), scaler = parameters([(4, 64)]), torch.amp.GradScaler("cpu")
    optimizer = train.AdamW([parameter])
    for factor in (gradient((4, 64), 0), math.inf, gradient((4, 64), 1)):
        optimizer.zero_grad()
        scaler.scale((parameter * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(snapshot(optimizer), snapshot(run(train.AdamW(parameters([(4, 64)])), range(2))))


def test_strides_and_the_gradients_type_do_not_matter():
    shapes = [(4, 20, 3, 3), (40, 33)]
    wanted = snapshot(run(train.AdamW(parameters(shapes)), range(2)))
    conv, matrix = (each.detach() for each in parameters(shapes))
    strided = [nn.Parameter(conv.to(memory_format=torch.channels_last)), nn.Parameter(matrix.t().contiguous().t())]
    assert_same(snapshot(run(train.AdamW(strided), range(2), lambda g, p: torch.empty_like(p).copy_(g))), wanted)
    wide = parameters(shapes)
    for parameter in wide:
        parameter.grad_dtype = torch.float64
    assert_same(snapshot(run(train.AdamW(wide), range(2), lambda g, p: g.double())), wanted)


def test_float64_parameters_keep_their_precision():
    parameter = nn.Parameter(torch.ones(40, dtype=torch.float64))
    parameter.grad = torch.ones_like(parameter)
    train.AdamW([parameter], lr=1e-10, weight_decay=1.0).step()
    torch.testing.assert_close(1 - parameter.detach(), torch.full_like(parameter, 2e-10), rtol=1e-4, atol=0)


def test_closures_frozen_parameters_and_version_counters():
    used, unused = parameters([(40,), (40,)])
    optimizer = train.AdamW([used, unused])

    def closure():
        loss = used.square().sum()
        loss.backward()
        return loss

    stale = used.square().sum()
    assert optimizer.step(closure) == stale
    assert list(optimizer.state) == [used]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_parameter_that_is_listed_twice_is_updated_once():
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = train.AdamW(parameters([(40,)]) * 2)
    assert_same(snapshot(run(optimizer, range(2)))[:1], snapshot(run(train.AdamW(parameters([(40,)])), range(2))))


@pytest.mark.slow
def test_a_compiled_step():
    optimizer = train.AdamW(parameters(SHAPES[:2]))
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert_same(snapshot(run(optimizer, range(2))), snapshot(run(train.AdamW(parameters(SHAPES[:2])), range(2))))


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@both_widths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_repeats_exactly(bits, dtype):
    first = run(train.AdamW(parameters(dtype=dtype), lr=0.01, state_bits=bits), range(2))
    resumed = train.AdamW(copy.deepcopy(first.param_groups[0]["params"]))
    resumed.load_state_dict(saved_and_loaded(first.state_dict()))
    copied = copy.deepcopy(first)
    wanted = snapshot(run(first, [2, 3]))
    assert_same(snapshot(run(resumed, [2, 3])), wanted)
    assert_same(snapshot(run(copied, [2, 3])), wanted)


def test_the_stored_state_of_version_1():
    stored = torch.load(ROOT / "tests/data/adamw_v1.pt", weights_only=True)
    values = [nn.Parameter(each) for each in stored["parameters"]]
    optimizer = train.AdamW([{"params": values[:2]}, {"params": values[2:]}])
    optimizer.load_state_dict(stored["optimizer"])
    assert [group["state_bits"] for group in optimizer.param_groups] == [8, 4]
    assert_same([[optimizer.state[each][name].dequantize() for name in MOMENTS] for each in values], stored["moments"])
    for parameter, given in zip(values, stored["gradients"], strict=True):
        parameter.grad = given
    optimizer.step()
    assert_same(snapshot(optimizer), stored["after a step"])


def test_the_state_of_torchs_adamw_loads():
    dense = run(torch.optim.AdamW(parameters(), lr=0.01), range(3))
    ours = train.AdamW(copy.deepcopy(dense.param_groups[0]["params"]))
    ours.load_state_dict(dense.state_dict())
    got, wanted = (run(each, [3]).param_groups[0]["params"] for each in (ours, dense))
    torch.testing.assert_close(got, wanted, rtol=0, atol=5e-4)


def test_a_step_sees_changes_to_the_state():
    optimizer = run(train.AdamW(parameters([(4, 256), (4, 256)]), weight_decay=0.0), [0])
    (written, one), (replaced, other) = optimizer.state.items()
    with pytest.warns(bt.GridWarning):
        one["exp_avg"][:, :64] = 1000.0
    other["exp_avg"] = torch.full((4, 256), 1000.0)
    run(optimizer, [1])
    for parameter in (written, replaced):
        moment = optimizer.state[parameter]["exp_avg"]
        assert moment.block_size == (1, 128)
        torch.testing.assert_close(moment.dequantize()[:, :64], torch.full((4, 64), 900.0), rtol=0.07, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["param_groups"][0].update(state_version=2), "version 2.*upgrade"),
        (lambda saved: saved["param_groups"][0].update(state_bits=4), "8 bits.*state_bits=4"),
        (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda saved: saved["state"][1].pop("exp_avg_sq"), "exp_avg_sq.*is None"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.zeros(3)), r"has shape \(3,\)"),
        (lambda saved: saved["state"][1].update(step=-1), "out of range"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    optimizer = run(train.AdamW(parameters(SHAPES[:2])), [0])
    saved = saved_and_loaded(optimizer.state_dict())
    before = snapshot(run(optimizer, [1]))
    change(saved)
    with pytest.raises(ValueError, match=f"AdamW: .*{message}"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "options",
    [
        *({"state_bits": 16}, {"state_bits": 8.0}, {"lr": -1}, {"lr": "1e-3"}, {"eps": math.nan}, {"betas": 0.9}),
        *({"betas": (0.9, 1)}, {"weight_decay": -1}, {"amsgrad": True}, {"capturable": True}, {"differentiable": True}),
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises((ValueError, TypeError), match=f"AdamW: {next(iter(options))}"):
        train.AdamW(parameters(), **options)
    with pytest.raises((ValueError, TypeError), match=f"AdamW: {next(iter(options))}"):
        train.AdamW([{"params": parameters(), **options}])


@pytest.mark.filterwarnings("ignore:AdamW.step")
@pytest.mark.parametrize("kind", ["sparse", "complex", "quantized", "resized"])
def test_a_bad_parameter_stops_the_step_before_it_starts(kind):
    good, bad = parameters([(40,), (4, 32)])
    if kind in ("complex", "quantized"):
        bad = nn.Parameter(bad.detach().cfloat() if kind == "complex" else bt.quantize(bad.detach(), "q8_0"))
    good.grad, bad.grad = torch.ones(40), torch.ones(4, 32, dtype=bad.dtype)
    if kind == "sparse":
        bad.grad = bad.grad.to_sparse()
    if kind == "resized":
        bad.data = torch.ones(8, 32)
    with pytest.raises((TypeError, ValueError), match=r"AdamW: a (parameter|gradient)"):
        train.AdamW([good, bad]).step()
    assert_same(good, parameters([(40,)])[0])
