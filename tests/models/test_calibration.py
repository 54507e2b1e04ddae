import copy

import pytest
import torch
from torch import nn

import blocktensor as bt
from blocktensor._models.quantize import calibration

from ..checkpoints import foreign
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


def test_it_equals_the_textbook_method():
    """Optimal brain surgeon, a column at a time, with the inverse taken anew for each."""
    original, x = nn.Linear(24, 6, bias=False), correlated(500, 24)
    q = quantized(original, "int4_sym", scale_rule="published", calibration=x).weight
    moments, weight, scale = (x.t() @ x).double(), original.weight.detach().double(), q.scale[:, 0].double()
    left = moments.diagonal().argsort(descending=True).tolist()
    moments += 0.01 * moments.diagonal().mean() * torch.eye(24)
    while left:
        inverse = torch.linalg.inv(moments[left][:, left])
        error = weight[:, left[0]] - (weight[:, left[0]] / scale).round().clamp(-8, 7) * scale
        weight[:, left] -= error[:, None] * inverse[0] / inverse[0, 0]
        left.pop(0)
    torch.testing.assert_close(q.dequantize(), weight.float())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("experts", [{}, {"experts_implementation": "eager"}])
def test_each_layer_of_a_model_is_seen_after_the_ones_before_are_quantized(kind, experts, monkeypatch):
    original, seen = tiny_model(kind, **experts).train(), []
    model, checked = copy.deepcopy(original), calibration._checked

    def spy(op, weight, moments):
        seen.append(
            (
                weight.names[0],
                sum(each.count for each in moments),
                sum(isinstance(p, bt.BlockTensor) for p in model.parameters()),
            )
        )
        return checked(op, weight, moments)

    monkeypatch.setattr(calibration, "_checked", spy)
    samples = [torch.randint(16, (2, 40)), {"input_ids": torch.randint(16, (1, 60))}, (torch.randint(16, (9, 60)),)]
    summary = bt.quantize_model(model, "mxfp4", skip=["lm_head", "wpe", "embed_tokens"], calibration=samples)
    assert sorted(name for name, _, _ in seen) == sorted(each.name for each in summary.weights if each.format)
    assert all(count == 680 * (2 if "experts" in name else 1) for name, count, _ in seen)
    assert [done for _, _, done in seen] == list(range(len(seen)))
    assert model.training
    assert torch.is_grad_enabled()
    plain = quantized(original, "mxfp4", skip=["lm_head", "wpe", "embed_tokens"])
    errors = [output_error(each.eval(), original.eval(), samples[2][0]) for each in (model, plain)]
    assert errors[0] < errors[1]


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
    assert not model[0]._forward_pre_hooks
    assert model(torch.ones(8)).requires_grad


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
    assert "hold NaN or Inf; check the samples" in failure("quantize", *arguments)
    assert not (tmp_path / "out").exists()
