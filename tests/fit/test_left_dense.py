"""What `quantize_model` leaves dense, and what it says about that."""

import peft
import pytest
import torch
import transformers as tf
from torch import nn

import blocktensor as bt

from ..helpers import assert_same_bits, assert_same_tensors, relative_error
from . import zoo
from .twins import quantized_names, with_twin

TARGETS = {"target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(**TARGETS, use_dora=True, modules_to_save=["lm_head"]),
    "frozen lora": lambda: peft.LoraConfig(**TARGETS, inference_mode=True, modules_to_save=["lm_head"]),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, prefix_projection=True),
    "frozen prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, inference_mode=True),
}
TABLE = [
    ("peft", "`quantize_model` on a model that has adapters, which stay dense and trainable", "works"),
    ("transformers", "A newly initialized head, which stays dense and trainable", "works"),
    ("torch", "Convolutions and `MultiheadAttention`, with `include=`", "works"),
]


@pytest.mark.parametrize("method", ADAPTERS)
def test_adapters_stay_as_they_are(method):
    base, alone = zoo.build("llama"), zoo.build("llama")
    originals = list(base.parameters())
    model = peft.get_peft_model(base, ADAPTERS[method]())
    added = {name: (p, p.requires_grad) for name, p in model.named_parameters() if not any(p is o for o in originals)}
    bt.quantize_model(model, "q4_0", overrides={"q_proj": "q8_0"})
    bt.quantize_model(alone, "q4_0")
    assert added
    assert all(model.get_parameter(name) is p and p.requires_grad == learns for name, (p, learns) in added.items())
    assert len(quantized_names(base)) == len(quantized_names(alone))


def test_what_is_trained_beside_adapters_stays_dense():
    model = zoo.build("llama")
    model.add_adapter(peft.LoraConfig(**TARGETS))
    model.lm_head.requires_grad_()
    both = nn.ModuleDict({"adapted": model, "other": nn.Linear(32, 32)})
    bt.quantize_model(both, "q4_0")
    assert "other.weight" in quantized_names(both)
    assert not any("lora" in name or "lm_head" in name for name in quantized_names(both))


@pytest.mark.parametrize(
    ("name", "new"), [("llama", {"score.weight"}), ("bert", {"classifier.weight", "bert.pooler.dense.weight"})]
)
@pytest.mark.slow
def test_a_new_head_stays_dense_however_the_model_is_quantized(name, new, tmp_path):
    def load(folder, **options):
        torch.manual_seed(0)
        return tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / folder, **options)

    base = zoo.build(name)
    base.save_pretrained(tmp_path / "dense")
    bt.quantize_model(base, "q4_0")
    base.save_pretrained(tmp_path / "quantized")
    model, forced = load("dense"), load("dense")
    bt.quantize_model(nn.Sequential(model), "q4_0")
    assert {key for key, p in model.named_parameters() if p.ndim == 2 and p.requires_grad} == new
    for other in (load("dense", quantization_config=bt.BlockTensorConfig("q4_0")), load("quantized")):
        assert_same_tensors(other.state_dict(), model.state_dict())
        assert all(other.get_parameter(key).requires_grad for key in new)
    bt.quantize_model(forced, "q4_0", overrides=dict.fromkeys(new, "q8_0"))
    assert new <= quantized_names(forced)


# Each layer, the shape of its input, and the dim of its weight that holds the input channels.
ON_REQUEST = {
    "Conv1d": (lambda: nn.Conv1d(64, 24, 3, padding=1), (2, 64, 9), 1),
    "Conv2d": (lambda: nn.Conv2d(128, 24, (3, 2), groups=2, padding=1, padding_mode="reflect"), (2, 128, 5, 5), 1),
    "Conv3d": (lambda: nn.Conv3d(64, 8, 1), (1, 64, 2, 3, 3), 1),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(64, 24, 2, stride=2), (2, 64, 3, 3), 0),
}


def seeded(make):
    return lambda: (torch.manual_seed(0), make())[1]


@pytest.mark.parametrize("name", ["q4_0", "nvfp4", "int8", "fp8_block", "q4_k_m"])
@pytest.mark.parametrize("layer", ON_REQUEST)
@pytest.mark.covering
def test_convolutions(layer, name, tmp_path):
    make, shape, dim = ON_REQUEST[layer]
    x, exact = torch.randn(shape, requires_grad=True), seeded(make)().weight.detach()
    model, twin = with_twin(seeded(make), name, include="*", calibration=[x.detach()], activations="q8_0")
    assert 0 < relative_error(model.weight.dequantize(), exact.double()) < 0.12
    assert model.weight.nbytes < 0.3 * exact.nbytes
    if name == "q4_0":
        blocks = [32 if each == dim else 1 for each in range(exact.ndim)]
        assert_same_bits(model.weight, bt.quantize(exact, name, block_size=blocks, scale_rule="search"))
    torch.testing.assert_close(*((y := each(x), torch.autograd.grad(y.square().sum(), x)) for each in (model, twin)))
    bt.save(model.state_dict(), tmp_path / "saved")
    assert_same_tensors(bt.load(tmp_path / "saved"), model.state_dict())


@pytest.mark.parametrize("width", [64, 32])
@pytest.mark.parametrize("is_training", [True, False])
def test_multihead_attention(width, is_training):
    make = seeded(lambda: nn.MultiheadAttention(64, 4, kdim=width, vdim=width, batch_first=True).train(is_training))
    model, twin = with_twin(make, include="*")
    assert quantized_names(model) == {name for name, each in model.named_parameters() if each.ndim == 2}
    x, memory = torch.randn(2, 5, 64), torch.randn(2, 7, width)
    for source in [memory, x][: 1 + (width == 64)]:
        with torch.set_grad_enabled(is_training):
            torch.testing.assert_close(model(x, source, source), twin(x, source, source))


def test_the_summary_gives_a_reason_for_every_dense_matrix():
    layers = {
        "linear": nn.Linear(32, 32),
        "skipped": nn.Linear(32, 32),
        "conv": nn.Conv2d(32, 32, 3),
        "included": nn.Conv2d(32, 32, 3),
        "stem": nn.Conv2d(3, 32, 3),
        "attention": nn.MultiheadAttention(32, 2),
        "lstm": nn.LSTM(32, 32),
        "limited": nn.Embedding(8, 32, max_norm=1),
        "lazy": nn.LazyLinear(3, bias=False),
        "norm": nn.LayerNorm(32),
    }
    summary = bt.quantize_model(nn.ModuleDict(layers), "q8_0", skip="skipped", include="included")
    assert dict(summary.left_dense) == {
        "skipped.weight": "`skip` names it",
        "conv.weight": "Conv2d is quantized only if `include` names it",
        "stem.weight": "a convolution over fewer than 16 channels",
        "attention.in_proj_weight": "MultiheadAttention is quantized only if `include` names it",
        "lstm.weight_ih_l0": "how LSTM uses it is not known",
        "lstm.weight_hh_l0": "how LSTM uses it is not known",
        "limited.weight": "an embedding with max_norm rewrites its rows",
        "lazy.weight": "not initialized until the first call",
    }
    assert "\nleft dense: lstm.weight_ih_l0 and 1 more: how LSTM uses it is not known\n" in str(summary)


def test_quantizing_nothing_warns(tmp_path):
    with pytest.warns(UserWarning, match=r"quantize_model: nothing was quantized \(0.weight: Conv2d .* `include`"):
        bt.quantize_model(nn.Sequential(nn.Conv2d(32, 32, 3), nn.LSTM(8, 8)), "q8_0")
    with pytest.warns(UserWarning, match="'cnov' matches no weight"):
        bt.quantize_model(nn.Linear(32, 32), "q8_0", include="cnov")
    zoo.build("llama").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="BlockTensorConfig: nothing was quantized"):
        tf.AutoModel.from_pretrained(tmp_path, quantization_config=bt.BlockTensorConfig("q8_0", skip="*"))
