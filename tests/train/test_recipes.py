"""The three matmuls of a converted layer, against float64 products of `bt.quantize`'s values and against torchao."""

import copy
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import blocktensor as bt
from benchmarks.training import saved_bytes
from blocktensor import _native, train
from blocktensor._train import operands
from blocktensor.train import Recipe

from ..helpers import ALL_FORMATS, relative_error, varied

NAMES = ["mxfp8", "nvfp4", "fp8", "int8"]
Operand = Recipe.Operand


def without_noise(name):
    pairs = vars(Recipe.named(name)).values()
    return Recipe(*([replace(each, rounding="nearest") for each in pair] for pair in pairs))


def rounded(values, operand):
    if operand is None:
        return values.double()
    if operand.rotation:
        values = operands.rotate(values, operand.rotation)
    options = {"block_size": operand.block_size, "scale_rule": operand.scale_rule}
    return bt.quantize(values, operand.format, **options).dequantize(torch.float32).double()


def expected(x, weight, gradient, recipe):
    """The output and the two gradients of a layer without a bias."""
    pairs = (x, weight), (gradient, weight.t()), (gradient.t(), x.t())
    return [
        rounded(a.detach(), first) @ rounded(b.detach(), second).t()
        for (a, b), (first, second) in zip(pairs, vars(recipe).values(), strict=True)
    ]


def results(model, x, gradient, call=None):
    x = x.detach().requires_grad_()
    model.zero_grad()
    out = (model if call is None else call)(x)
    out.backward(gradient)
    return [out.detach(), x.grad, *(each.grad for each in model.parameters())]


def assert_near(actual, wanted, tolerance=2e-6):
    for each, other in zip(actual, wanted, strict=True):
        assert each.shape == other.shape
        assert relative_error(each, other.double()) < tolerance


def check(recipe, tokens, inputs, outputs):
    layer, x, gradient = nn.Linear(inputs, outputs), varied(tokens, inputs), varied(tokens, outputs) * 1e-3
    out, *gradients = expected(x, layer.weight, gradient, recipe)
    wanted = [out + layer.bias.detach(), *gradients, gradient.sum(0)]
    assert_near(results(train.convert(layer, recipe), x, gradient), wanted)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 5, 7), (37, 131, 70), (256, 160, 288)], ids=str)
def test_each_matmul_has_quantized_operands(name, sizes, either_way):
    check(without_noise(name), *sizes)


@pytest.mark.parametrize("name", NAMES)
def test_on_the_reference_backend(name):
    with bt.backend("reference"):
        check(without_noise(name), 37, 45, 70)


def test_any_format_makes_a_recipe():
    for fmt in ALL_FORMATS:
        layer, x, gradient = nn.Linear(70, 9, bias=False), torch.randn(45, 70), torch.randn(45, 9)
        recipe = Recipe(*[(Operand(fmt), Operand(fmt))] * 3)
        wanted = expected(x, layer.weight, gradient, recipe)
        assert_near(results(train.convert(layer, recipe), x, gradient), wanted, 1e-5)


@pytest.mark.parametrize("pair", [(None, None), (None, Operand("mxfp4")), (Operand("mxfp4"), None)], ids=str)
def test_operands_may_stay_dense(pair):
    check(Recipe(pair, pair, pair), 37, 45, 70)


def test_every_matmul_may_be_rotated():
    pair = (Operand("mxfp4", rotation=32),) * 2
    check(Recipe(pair, pair, pair), 37, 45, 70)


@pytest.mark.parametrize("size", [1, 16, 32])
def test_the_rotation_is_a_hadamard_transform_of_whole_runs(size):
    identity = torch.eye(2 * size + size // 2)
    matrix = operands.rotate(identity, size)
    run = matrix[:size, :size]
    torch.testing.assert_close(run.abs(), torch.full_like(run, size**-0.5))
    torch.testing.assert_close(run @ run.t(), torch.eye(size))
    assert torch.equal(matrix, torch.block_diag(run, run, torch.eye(size // 2)))
    assert torch.equal(matrix, operands.rotate(identity.t(), size))


def test_the_nvfp4_recipe_is_nvidias():
    weight, plain, noisy = Operand("nvfp4", (16, 16)), Operand("nvfp4"), Operand("nvfp4", rounding="stochastic")
    rotated = Operand("nvfp4", rounding="stochastic", rotation=16), Operand("nvfp4", rotation=16)
    assert Recipe.named("nvfp4") == Recipe((plain, weight), (noisy, weight), rotated)


def test_mxfp8_equals_torchaos_emulated_recipe():
    theirs = pytest.importorskip("torchao.prototype.moe_training.mxfp8_linear")
    peer = theirs.MXFP8Linear(160, 96, kernel_preference=theirs.KernelPreference.EMULATED)
    layer = train.convert(nn.Linear(160, 96), "mxfp8")
    layer.load_state_dict(peer.state_dict())
    x, gradient = varied(2, 64, 160), varied(2, 64, 96) * 1e-4
    assert_near(results(layer, x, gradient), results(peer, x, gradient), 1e-6)


def test_stochastic_gradients_are_unbiased_and_follow_the_seed():
    recipe = Recipe.named("nvfp4")
    layer, x, gradient = train.convert(nn.Linear(32, 48, bias=False), recipe), torch.randn(40, 32), torch.randn(40, 48)
    weight, saved = rounded(layer.weight.detach().t(), recipe.grad_input[1]), rounded(x.t(), recipe.grad_weight[1])
    wanted = [gradient.double() @ weight.t(), operands.rotate(gradient.t(), 16).double() @ saved.t()]
    draws = [results(layer, x, gradient)[1:] for _ in range(100)]
    for each, exact in zip(zip(*draws, strict=True), wanted, strict=True):
        assert relative_error(torch.stack(each).mean(0), exact) < 0.125 * relative_error(each[0], exact)
    twice = [torch.manual_seed(5) and results(layer, x, gradient) for _ in range(2)]
    assert all(map(torch.equal, *twice))


@pytest.mark.parametrize("name", NAMES)
def test_tiny_gradients_survive_and_overflow_arrives(name):
    layer, x, gradient = train.convert(nn.Linear(64, 64), name), torch.randn(64, 64), torch.randn(64, 64)
    usual, tiny = (torch.manual_seed(0) and results(layer, x, gradient * factor)[1:] for factor in (1, 2.0**-60))
    assert_near([each * 2.0**60 for each in tiny], usual)
    gradient[3, 5] = torch.inf
    assert not any(each.isfinite().all() for each in results(layer, x, gradient)[1:])


def test_int8_multiplies_integers_in_all_three_matmuls():
    if bt.backend_info().instruction_set in (None, "portable"):
        pytest.skip("this instruction set has no integer kernels")
    layer = train.convert(nn.Linear(320, 320), "int8")
    _native._take_path_counts()
    results(layer, torch.randn(320, 320), torch.randn(320, 320))
    paths = [path for path in _native._take_path_counts() if path.startswith("gem")]
    assert paths
    assert all("integer" in path for path in paths)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("shape", "outputs"), [((0, 8), 4), ((2, 0, 8), 4), ((3, 0), 4), ((3, 8), 0)], ids=str)
def test_empty_shapes(shape, outputs):
    dense, x, gradient = nn.Linear(shape[-1], outputs), torch.randn(shape), torch.randn(*shape[:-1], outputs)
    actual = results(train.convert(copy.deepcopy(dense), "nvfp4"), x, gradient)
    torch.testing.assert_close(actual, results(dense, x, gradient))


def test_inputs_of_any_rank_and_strides():
    layer, x = train.convert(nn.Linear(40, 24), "mxfp8"), torch.randn(40, 3, 11).permute(2, 1, 0)
    flat = results(layer, x.reshape(33, 40), torch.ones(33, 24))
    actual = results(layer, x, torch.ones(()).expand(11, 3, 24))
    assert_near([each.reshape(other.shape) for each, other in zip(actual, flat, strict=True)], flat)
    assert_near([layer(x[0, 0]).relu_().detach()], [flat[0][0].relu()])
    quantized = bt.quantize(x, "q8_0")
    assert torch.equal(layer(quantized), layer(quantized.dequantize()))
    with torch.inference_mode():
        assert torch.equal(layer(x.clone()), actual[0])
    assert layer.to("meta")(x.to("meta")).shape == (11, 3, 24)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_other_dtypes(name, dtype):
    recipe, layer = without_noise(name), nn.Linear(70, 50, bias=False, dtype=dtype)
    x, gradient = torch.randn(40, 70, dtype=dtype), torch.randn(40, 50, dtype=dtype)
    actual = results(train.convert(layer, recipe), x, gradient)
    assert {each.dtype for each in actual} == {dtype}
    assert_near(actual, expected(x, layer.weight, gradient, recipe), max(torch.finfo(dtype).eps / 2, 2e-6))


@pytest.mark.parametrize("name", NAMES)
def test_autocast_rounds_only_the_output(name):
    recipe, layer = without_noise(name), nn.Linear(70, 50, bias=False)
    x, gradient = torch.randn(40, 70), torch.randn(40, 50).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out, *gradients = results(train.convert(layer, recipe), x, gradient)
    assert [each.dtype for each in (out, *gradients)] == [torch.bfloat16, torch.float32, torch.float32]
    exact, *wanted = expected(x, layer.weight, gradient, recipe)
    assert_near([out], [exact], 2.0**-8)
    assert_near(gradients, wanted)


class Branches(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        return sum(layer(x) for layer in self.layers)


@pytest.mark.parametrize(("name", "most"), [("mxfp8", 0.55), ("fp8", 0.55), ("int8", 0.55), ("nvfp4", 0.3)])
@pytest.mark.parametrize("tokens", [256, 250])
def test_layers_that_share_an_input_save_one_quantized_copy(name, most, tokens):
    model, x = Branches(128).bfloat16(), torch.randn(2, tokens // 2, 128).bfloat16().requires_grad_()
    assert saved_bytes(model, x) == x.nbytes
    assert 0 < saved_bytes(train.convert(model, name), x) <= most * x.nbytes
    assert saved_bytes(model.requires_grad_(False), x) == 0


def test_the_dense_input_is_freed_and_a_changed_one_is_saved_again():
    layer, x = train.convert(nn.Linear(32, 32), "mxfp8"), torch.randn(32, 32, requires_grad=True) + 1
    first = layer(x)
    second = layer(x.mul_(2))
    reference = weakref.ref(x.untyped_storage())
    del x
    gc.collect(0)
    assert reference() is None
    once, twice = (torch.autograd.grad(out.sum(), layer.weight)[0] for out in (first, second))
    assert torch.equal(2 * once, twice)


def network(recipe, dropout=0.3):
    torch.manual_seed(0)
    return train.convert(nn.Sequential(nn.Linear(40, 70), nn.Dropout(dropout), nn.GELU(), nn.Linear(70, 40)), recipe)


ALL_NOISY = Recipe(*[(Operand("mxfp4", rounding="stochastic"),) * 2] * 3)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", [*NAMES, pytest.param(ALL_NOISY, id="all stochastic")])
def test_checkpointing_changes_no_bit(recipe, reentrant):
    model, x, gradient = network(recipe), torch.randn(37, 40), torch.randn(37, 40)
    calls = (
        lambda x: model(model(x)),
        lambda x: checkpoint(model, checkpoint(model, x, use_reentrant=reentrant), use_reentrant=reentrant),
    )
    plain, recomputed = (torch.manual_seed(1) and results(model, x, gradient, call) for call in calls)
    assert all(map(torch.equal, plain, recomputed))


def test_the_forward_pass_draws_no_random_numbers():
    model, x = network("nvfp4", dropout=0), torch.randn(37, 40)
    state = torch.get_rng_state()
    model(x)
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.slow
def test_one_compiled_graph_serves_any_number_of_tokens(fresh_compiler):
    model = network(without_noise("nvfp4"), dropout=0)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((37, "default"), (50, "fail_on_recompile"), (5, "fail_on_recompile")):
        x, gradient = torch.randn(tokens, 40), torch.randn(tokens, 40)
        with torch.compiler.set_stance(stance):
            assert_near(results(model, x, gradient, compiled), results(model, x, gradient))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most", "compiler"), [("int8", 0.55, "inductor"), ("nvfp4", 0.3, "aot_eager_decomp_partition")]
)
def test_a_compiled_graph_saves_one_quantized_copy(name, most, compiler, fresh_compiler):
    """The second backend has inductor's partitioner, without the half minute that its random kernels take to build."""
    model, x = train.convert(Branches(128), name), torch.randn(2, 64, 128, requires_grad=True)
    compiled, gradient = torch.compile(model, backend=compiler, fullgraph=True), torch.randn(2, 64, 128)
    assert 0 < saved_bytes(compiled, x) <= most * x.nbytes / 2
    first, second, eager = (results(model, x, gradient, call) for call in (compiled, compiled, model))
    assert_near(first[:1], eager[:1])
    assert_near(first, eager, 0.25 if name == "nvfp4" else 2e-6)
    assert torch.equal(first[1], second[1]) == (name != "nvfp4")  # each step has new noise


@pytest.mark.slow
def test_compiled_with_checkpointing_and_autocast(fresh_compiler):
    model, x, gradient = network("nvfp4", dropout=0), torch.randn(37, 40), torch.randn(37, 40).bfloat16()

    def call(x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    actual = results(model, x, gradient, torch.compile(call, backend="aot_eager", fullgraph=True))
    wanted = results(model, x, gradient, call)
    assert torch.equal(actual[0], wanted[0])
    assert_near(actual, wanted, 0.35)  # the noise differs


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Operand("fp3"), ValueError, "Recipe.Operand: unknown format 'fp3'"),
        (lambda: Operand("int8", (1, 2, 3)), ValueError, "Recipe.Operand: block_size"),
        (lambda: Operand("int8", scale_rule="rceil"), ValueError, "Recipe.Operand: int8 has no scale rule"),
        (lambda: Operand("int8", rounding="up"), ValueError, "Recipe.Operand: rounding is 'up'"),
        (lambda: Operand("int8", rotation=24), ValueError, "rotation is 24; use 0, or a power of two"),
        (lambda: Operand("int8", rotation=True), ValueError, "rotation is True"),
        (lambda: Recipe("int8", "int8", "int8"), TypeError, "Recipe: forward is 'int8'; pass two operands"),
        (lambda: Recipe(*[(Operand("int8", rotation=16), None)] * 3), ValueError, "would not cancel"),
        (lambda: Recipe.named("fp4"), ValueError, "unknown recipe 'fp4'; use one of mxfp8, nvfp4, fp8, int8"),
        (lambda: network(8), TypeError, "convert: the recipe is 8"),
        (lambda: network("int8")(torch.ones(2, 41)), ValueError, r"shape \(2, 41\); its last dim must be 40"),
        (lambda: network("int8")(torch.ones(2, 40).half()), TypeError, "the input is torch.float16, but the weight"),
        (lambda: network("int8")(torch.ones(2, 40, device="meta")), ValueError, "the input is on meta"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_there_is_no_second_derivative():
    x = torch.randn(2, 40, requires_grad=True)
    with pytest.raises(ValueError, match="no second derivative"):
        torch.autograd.grad(network("int8")(x).sum(), x, create_graph=True)
