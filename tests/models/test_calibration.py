import copy
import itertools
import platform
import re
import tempfile
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from tqdm import tqdm

import blocktensor as bt
from blocktensor._checkpoint.files import scratch
from blocktensor._checkpoint.files.mapping import is_mapped
from blocktensor._checkpoint.reader import open_model
from blocktensor._models.hf import loading
from blocktensor._models.quantize.calibration import Calibration
from blocktensor._models.quantize.curvature import INPUT_DAMPING, OUTPUT_DAMPING, Curvature
from blocktensor._models.quantize.gptq import quantize_with_gptq
from blocktensor._models.quantize.samples import calls_of, probes_of, with_own_samples
from blocktensor._models.weights import find_weights

from ..checkpoints import foreign
from ..fit import zoo
from ..helpers import ALL_FORMATS, ROOT, assert_same_bits, assert_same_tensors, failure, run
from ..tiny_models import save_overflowing_model, save_tiny_model, tiny_model

TEXT = ROOT / "LICENSE"


def correlated(rows, columns):
    mixing = torch.randn(columns, columns, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, columns) * torch.logspace(0, -2, columns) @ mixing


def output_error(model, original, x):
    with torch.no_grad():
        outputs = [getattr(y := each(x), "logits", y) for each in (model, original)]
    return float((outputs[0] - outputs[1]).norm() / outputs[1].norm())


def quantized(original, *args, **options):
    model = copy.deepcopy(original)
    bt.quantize_model(model, *args, **options)
    return model


@pytest.mark.parametrize("record", ALL_FORMATS, ids=lambda record: record.name)
@pytest.mark.parametrize("block_size", [None, (5, 24), (8, 1)])
def test_feedback_lowers_the_error_on_new_inputs_for_any_format_and_grid(record, block_size):
    original, x = nn.Linear(100, 40), correlated(200, 100)
    plain = quantized(original, record, block_size=block_size)
    model = quantized(original, record, block_size=block_size, calibration=correlated(1000, 100).chunk(3))
    assert output_error(model, original, x) < 0.85 * output_error(plain, original, x)
    assert (model.weight.block_size, model.weight.nbytes) == (plain.weight.block_size, plain.weight.nbytes)
    assert plain.weight.outer_scale is None or torch.equal(plain.weight.outer_scale, model.weight.outer_scale)


def textbook_row(row, hessian, scale):
    """Optimal brain surgeon, a column at a time, with the inverse taken anew for each."""
    left = hessian.diagonal().argsort(descending=True).tolist()
    while left:
        inverse = torch.linalg.inv(hessian[left][:, left])
        error = row[:, left[0]] - (row[:, left[0]] / scale).round().clamp(-8, 7) * scale
        row[:, left] -= error[:, None] * inverse[0] / inverse[0, 0]
        left.pop(0)
    return row


def damped(factor, damping):
    return factor + torch.diag(damping[0] * factor.diagonal().mean() + damping[1] * factor.diagonal())


@pytest.mark.parametrize("rows", [6, 100])
def test_it_equals_the_textbook_method(rows):
    """With enough rows, each group of them first moves to the minimum of the cost, given the errors before it."""
    weight, x, g = torch.randn(rows, 24), correlated(500, 24), correlated(500, rows)
    own = Curvature(x.t() @ x, g.t() @ g, None, 500)
    q = quantize_with_gptq(bt.quantize(weight, "int4_sym"), weight, False, [own], "published")
    inputs, outputs = damped(own.inputs.double(), INPUT_DAMPING), damped(own.outputs.double(), OUTPUT_DAMPING)
    order, expected = outputs.diagonal().argsort(descending=True), weight.double()
    for start, end in itertools.pairwise([0, 6] if rows == 6 else [0, 33, 66, 100]):
        done, left, group = order[:start], order[start:], order[start:end]
        moves = torch.linalg.solve(outputs[left][:, left], outputs[left][:, done] @ (weight[done] - expected[done]))
        expected[group] = textbook_row(weight[group] + moves[: end - start], inputs, q.scale[group, 0].double())
    torch.testing.assert_close(q.dequantize(), expected.float())


def curvatures_of(model, samples):
    found = {}
    calibration = Calibration("", model, calls_of("", model, samples), partial(tqdm, disable=True))
    calibration.measure(find_weights(model), lambda weight, own: found.update({weight.names[0]: own}), "")
    return found


class Branching(nn.Module):
    """Its layers are joined by a skip connection, an in-place op, and a layer that runs twice."""

    def __init__(self):
        super().__init__()
        self.table, self.first, self.twice = nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, ids):
        x = self.table(ids)
        return self.twice(torch.relu_(self.twice(self.first(x).mul_(3))) + x)


@pytest.mark.parametrize("name", ["branching", *zoo.MODELS])
def test_a_layer_at_a_time_gives_the_gradients_of_one_backward_pass(name):
    model = Branching() if name == "branching" else zoo.build(name).requires_grad_()
    sample = {"ids": torch.randint(10, (50,))} if name == "branching" else zoo.inputs(model)
    expected = {weight.names[0]: 0 for weight in find_weights(model) if weight.parameter.ndim == 2}

    def note(name, module, args, output):
        size = args[0].detach().square().sum(-1, keepdim=True) if isinstance(module, nn.Linear) else 1
        output.register_hook(lambda g: expected.update({name: expected[name] + float((size * g.square()).sum())}))

    with ExitStack() as hooks:
        for weight in find_weights(model):
            for module in {module for module, _ in weight.slots if type(module) in (nn.Linear, nn.Embedding)}:
                hooks.enter_context(module.register_forward_hook(partial(note, weight.names[0])))
        torch.autograd.backward(*zip(*probes_of(model(**sample), torch.Generator().manual_seed(0)), strict=True))
    model.zero_grad()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*autograd fails")
        found = curvatures_of(model, [sample])
    plain = [w for w in find_weights(model) if all(type(each) in (nn.Linear, nn.Embedding) for each, _ in w.slots)]
    expected = {each.names[0]: value for each in plain if (value := expected[each.names[0]])}
    assert expected
    assert {name: float(found[name][0].rows.sum()) for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-9)
    assert all(each.grad is None for each in model.parameters())


def test_the_probe_of_logits_measures_the_kl_divergence():
    logits, change = torch.randn(1, 9).expand(20000, 9).requires_grad_(), 0.01 * torch.randn(9)
    ((_, probe),) = probes_of({"logits": logits}, torch.Generator().manual_seed(0))
    p, q = (each.double().log_softmax(-1) for each in (logits[0].detach(), logits[0].detach() + change))
    assert float((probe @ change).square().mean()) / 2 == pytest.approx(float((p.exp() * (p - q)).sum()), rel=0.05)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("experts", [{}, {"experts_implementation": "eager"}])
def test_each_weight_of_a_model_sees_every_token(kind, experts):
    original, skip = tiny_model(kind, **experts).train(), ["wpe"] * (kind == "gpt2")
    samples = [torch.randint(16, (2, 40)), {"input_ids": torch.randint(16, (1, 60))}, (torch.randint(16, (9, 60)),)]
    for name, own in curvatures_of(original, samples).items():
        is_tied = original.get_parameter(name) is original.lm_head.weight and name != "lm_head.weight"
        assert name.endswith("wpe.weight") or sum(each.count for each in own) == 680 * (
            1 + ("experts" in name or is_tied)
        )
    model, plain = quantized(original, "mxfp4", skip=skip, calibration=samples), quantized(original, "mxfp4", skip=skip)
    assert model.training
    assert torch.is_grad_enabled()
    errors = [output_error(each.eval(), original.eval(), samples[2][0]) for each in (model, plain)]
    assert errors[0] < 0.8 * errors[1]


def test_errors_go_where_later_layers_do_not_notice_them():
    """The inputs are white, so GPTQ alone could gain nothing."""
    original, x = nn.Sequential(nn.Linear(32, 256), nn.Linear(256, 4)), torch.randn(2000, 32)
    model, plain = (quantized(original, "q4_0", skip="1", calibration=samples) for samples in (x, None))
    x = torch.randn(500, 32)
    assert output_error(model, original, x) < 0.7 * output_error(plain, original, x)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()


@pytest.mark.parametrize("is_in_layer", [False, True])
@pytest.mark.parametrize("step", [Opaque.apply, lambda x: torch.from_numpy(x.numpy())], ids=["no backward", "numpy"])
def test_a_model_that_autograd_cannot_follow_still_gets_gptq(step, is_in_layer):
    original, x = nn.Sequential(nn.Linear(64, 16)), correlated(500, 64)
    (original.append(nn.Identity()))[1].forward = step
    model, plain = copy.deepcopy(original), quantized(original, "q4_0")
    whole = nn.Sequential()
    whole.layers, whole.forward = nn.ModuleList([model]), lambda x: model(x)
    with pytest.warns(UserWarning, match="autograd fails in this model"):
        bt.quantize_model(whole if is_in_layer else model, "q4_0", calibration=x)
    assert output_error(model, original, x) < 0.85 * output_error(plain, original, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_changes_nothing(mode):
    original, ids = tiny_model("llama"), torch.randint(256, (2, 40))
    model, expected = copy.deepcopy(original).requires_grad_(False), quantized(original, "q4_0", calibration=ids)
    with mode():
        bt.quantize_model(model, "q4_0", calibration=ids.clone())
    assert_same_tensors(model.state_dict(), expected.state_dict())


def test_a_model_writes_its_own_samples(tmp_path, monkeypatch):
    original = bt.load_model(folder := save_tiny_model(tmp_path / "in", "gpt2"))
    state, ids = torch.get_rng_state(), torch.cat(with_own_samples("", original, [], partial(tqdm, disable=True)))
    assert torch.equal(state, torch.get_rng_state())
    with torch.no_grad():  # Samples of the model's own distribution have its entropy as their loss.
        logs = original(ids).logits[:, :-1].log_softmax(-1)
    assert float(logs.gather(2, ids[:, 1:, None]).mean()) == pytest.approx(
        float((logs.exp() * logs).sum(2).mean()), 0.02
    )
    model = quantized(original, "q4_0", calibration="self")
    assert output_error(model, original, ids) < 0.9 * output_error(quantized(original, "q4_0"), original, ids)
    run("quantize", folder, tmp_path / "out", "--format", "q4_0", "--calibration", "self", "--device", "cpu")
    assert_same_tensors(bt.load_model(tmp_path / "out").state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="a Linear cannot write its own samples"):
        bt.quantize_model(nn.Linear(8, 8), "q4_0", calibration="self")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "self").write_text("A file of that name comes first.")
    assert "too short" in failure("quantize", folder, "no", "--format", "q4_0", "--calibration", "self")


@pytest.mark.parametrize("kind", ["wide", "wide_moe"])
@pytest.mark.parametrize("out", ["dense", "q.gguf"])
def test_files_back_the_weights_of_a_model_that_is_calibrated(kind, out, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "_LEAST_BYTES", 1)
    run("convert", save_tiny_model(tmp_path / "in", kind), tmp_path / out)
    model = loading.model_on_disk(open_model(tmp_path / out))
    assert all(map(is_mapped, model.parameters()))
    assert_same_tensors(model.state_dict(), bt.load_model(tmp_path / out).state_dict())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tests the heap of glibc")
def test_what_a_layer_frees_does_not_stay_resident():
    pins, before, after = [], [], []

    def resident():
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    class LeavesHoles(nn.Linear):
        def forward(self, x):
            before.append(resident())
            chunks = [b"x" * size for size in [100_000] * 1000]  # too small for glibc to map them on their own
            pins.extend(chunks[49::50])
            after.append(resident())
            return super().forward(x)

    model = nn.Sequential(LeavesHoles(32, 32), LeavesHoles(32, 32), nn.Linear(32, 8))
    bt.quantize_model(model, "q4_0", calibration=torch.randn(64, 32))
    assert len(before) == 4  # both layers forwards, and then backwards
    assert min(peak - later for peak, later in zip(after, before[1:], strict=False)) > 50e6


def test_a_scratch_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(ValueError, match=r"temporary file in .*gone .* set TMPDIR"):
        quantized(nn.Linear(64, 8), "q4_0", calibration=torch.randn(4096, 64))


def test_weights_that_no_sample_reaches_are_searched_without_data():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused, self.starved = (nn.Linear(32, 32) for _ in range(3))

        def forward(self, x):
            return self.used(self.used(x)) + self.starved(0 * x)

    original = Model()
    model, plain = quantized(original, "nvfp4", calibration=torch.randn(99, 32)), quantized(original, "nvfp4")
    for name in ("unused", "starved"):
        assert_same_bits(getattr(model, name).weight, getattr(plain, name).weight)


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([], ValueError, "holds no inputs"),
        (["some text"], ValueError, "holds no inputs"),
        (3, TypeError, "calibration is a int"),
        (TEXT, ValueError, "pass token ids"),
        ([torch.ones(2, 7)], RuntimeError, "cannot be multiplied"),
        ([torch.full((2, 8), torch.nan)], ValueError, "inputs of 0.weight hold NaN"),
    ],
)
def test_bad_samples_leave_the_model_as_it_was(samples, error, message):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(error, match=message):
        bt.quantize_model(model, "mxfp4", calibration=samples)
    assert not isinstance(model[0].weight, bt.BlockTensor)
    assert "forward" not in vars(model[0])
    assert model(torch.ones(8)).requires_grad


def test_a_device_without_calibration_gets_a_warning(tmp_path, capsys):
    run("quantize", save_tiny_model(tmp_path / "in", "gpt2"), tmp_path / "out", "--format", "q4_0", "--device", "cpu")
    assert "warning: --device has no effect without --calibration or --bits" in capsys.readouterr().err


def test_the_command_gives_what_quantize_model_gives(tmp_path):
    folder = save_tiny_model(tmp_path, "gpt2")
    run("quantize", folder, tmp_path / "out", "--format", "nvfp4", "--calibration", TEXT)
    model = bt.load_model(folder)
    bt.quantize_model(model, "nvfp4", calibration=TEXT)
    assert_same_tensors(bt.load_model(tmp_path / "out").state_dict(), model.state_dict())
    (tmp_path / "short.txt").write_text("Too short.")
    assert "too short" in failure(
        "quantize", folder, tmp_path / "no", "--format", "nvfp4", "--calibration", tmp_path / "short.txt"
    )


def test_calibrated_experts_in_the_form_of_another_convention(tmp_path):
    folder, ids = save_tiny_model(tmp_path, "wide_moe"), torch.tensor([list(TEXT.read_bytes()[600:900])]) - 33
    (text := tmp_path / "text.txt").write_bytes(TEXT.read_bytes()[:2000])
    for name, flags in (("plain", []), ("calibrated", ["--calibration", text])):
        run("quantize", folder, tmp_path / name, "--format", "nvfp4", "--to", "compressed-tensors", *flags)
    plain, calibrated = bt.load(tmp_path / "plain"), bt.load(tmp_path / "calibrated")
    for name, values in foreign.read_compressed_tensors(tmp_path / "calibrated").items():
        assert_same_bits(calibrated[name], values)
        assert torch.equal(calibrated[name].outer_divisor, plain[name].outer_divisor)
        assert not torch.equal(calibrated[name].codes, plain[name].codes)
    errors = [
        output_error(bt.load_model(tmp_path / name), bt.load_model(folder), ids.clamp(min=0))
        for name in ("calibrated", "plain")
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("size", [0, 4e-23, 1e-20, 1e18])
def test_inputs_whose_squares_are_at_the_ends_of_float32(size):
    original, x = nn.Linear(64, 8), torch.zeros(1, 64)
    x[0, 0] = size
    assert quantized(original, "q8_0", calibration=x).weight.dequantize().allclose(original.weight, atol=0.01)


def test_the_command_names_activations_that_overflow(tmp_path):
    arguments = (save_overflowing_model(tmp_path / "in"), tmp_path / "out", "--format", "q8_0", "--calibration", TEXT)
    assert re.search("hold NaN or Inf; .* or use a float32 model", failure("quantize", *arguments))
    assert not (tmp_path / "out").exists()
