import copy
import logging

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import blocktensor as bt

from ..helpers import assert_same_bits, dense, relative_error
from ..tiny_models import CONFIGS, greedy, tiny_model


def quantized_with_twin(model, name):
    """The model, quantized, and a dense model with the same values."""
    twin = copy.deepcopy(model)
    bt.quantize_model(model, name)
    twin.load_state_dict({key: dense(value) for key, value in model.state_dict().items()})
    return model, twin


def formats_of(model):
    return {
        name: p.format.name
        for name, p in model.named_parameters(remove_duplicate=False)
        if isinstance(p, bt.BlockTensor)
    }


def test_greedy_tokens_equal_the_dequantized_model(fmt):
    model, twin = quantized_with_twin(tiny_model("llama"), fmt)
    assert greedy(model) == greedy(twin)


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_architecture_runs_on_the_kernels(kind, mode, caplog):
    model, twin = quantized_with_twin(tiny_model(kind), "nvfp4")
    with caplog.at_level(logging.DEBUG, "blocktensor"), mode():
        assert greedy(model) == greedy(twin)
    assert not [record for record in caplog.records if record.name == "blocktensor"]


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_each_way_to_run_experts(kind, implementation):
    model, twin = quantized_with_twin(tiny_model(kind, experts_implementation=implementation), "mxfp4")
    assert greedy(model, 4) == greedy(twin, 4)


@pytest.mark.slow
def test_a_real_model(hub_model):
    model, twin = quantized_with_twin(AutoModelForCausalLM.from_pretrained(hub_model, dtype=torch.float32), "mxfp4")
    assert greedy(model) == greedy(twin)


@pytest.mark.parametrize(
    ("kind", "name", "block_size"),
    [
        ("llama", "model.layers.0.mlp.up_proj.weight", (1, 32)),
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", (32, 1)),
        ("gpt2", "transformer.wpe.weight", (1, 32)),
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj", (1, 32, 1)),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj", (1, 32, 1)),
        ("qwen3_moe", "model.layers.0.mlp.experts.down_proj", (1, 1, 32)),
    ],
)
def test_blocks_follow_the_contracted_dim(kind, name, block_size):
    model = tiny_model(kind)
    before = model.get_parameter(name).detach()
    bt.quantize_model(model, "mxfp4")
    assert model.get_parameter(name).block_size == block_size
    assert_same_bits(
        model.get_parameter(name), bt.quantize(before, "mxfp4", block_size=block_size, scale_rule="search")
    )


def test_experts_that_do_not_declare_their_orientation():
    for gate_up, down, block_size in [((2, 64, 96), (2, 48, 64), (1, 16, 1)), ((2, 96, 64), (2, 64, 48), (1, 1, 16))]:
        experts = nn.ParameterDict({"gate_up_proj": torch.randn(gate_up), "down_proj": torch.randn(down)})
        bt.quantize_model(nn.ModuleDict({"experts": experts}), "nvfp4")
        assert experts.down_proj.block_size == experts.gate_up_proj.block_size == block_size
        assert experts.down_proj.outer_scale.shape == (2, 1, 1)


def test_what_is_left_alone():
    model = nn.Sequential(
        nn.Conv1d(8, 8, 3), nn.LayerNorm(8), nn.Embedding(8, 8, max_norm=1), nn.LazyLinear(3), nn.Linear(8, 8)
    )
    bt.quantize_model(model, "int8")
    assert formats_of(model) == {"4.weight": "int8"}
    assert isinstance(model[4].weight, nn.Parameter)
    assert not model[4].weight.requires_grad


def test_torchs_own_transformer():
    model, twin = quantized_with_twin(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), "q8_0")
    x = torch.randn(2, 5, 32)
    with torch.no_grad():
        torch.testing.assert_close(model(x), twin(x))


def test_tied_weights_stay_tied():
    model = tiny_model("llama")
    bt.quantize_model(model, "mxfp4")
    for each in (model, copy.deepcopy(model), model.bfloat16()):
        assert each.lm_head.weight is each.model.embed_tokens.weight
        assert each.lm_head.weight.format.name == "mxfp4"


def test_patterns():
    model = tiny_model("llama")
    bt.quantize_model(model, "mxfp4", skip=["lm_head", "layers.1"], overrides={"down_proj": "q8_0", "*.mlp.*": "nvfp4"})
    assert {name.removeprefix("model.layers.0."): value for name, value in formats_of(model).items()} == {
        **{f"self_attn.{letter}_proj.weight": "mxfp4" for letter in "qkvo"},
        "mlp.gate_proj.weight": "nvfp4",
        "mlp.up_proj.weight": "nvfp4",
        "mlp.down_proj.weight": "q8_0",
    }
    with pytest.warns(UserWarning, match="'lm_haed' matches no weight"):
        bt.quantize_model(model, "mxfp4", skip="lm_haed")


@pytest.mark.parametrize("options", [{"overrides": {"1": "fp3"}}, {"block_size": 0}, {"scale_rule": "up"}])
def test_bad_options_change_nothing(options):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.raises(ValueError, match="quantize_model: "):
        bt.quantize_model(model, "mxfp4", **options)
    assert not formats_of(model)


def test_summary_and_progress(capsys):
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8))
    exact = model[0].weight.detach().double()
    summary = bt.quantize_model(model, "mxfp4", skip="1")
    assert capsys.readouterr().err == ""
    error = relative_error(model[0].weight.dequantize(), exact)
    assert summary.weights[0].error == pytest.approx(error)
    assert (summary.bytes_before, summary.bytes_after) == (9376, 9376 - 8192 + 1088)
    assert [" ".join(line.split()) for line in str(summary).splitlines()[1:]] == [
        f"0.weight 32x64 mxfp4 8.2 kB 1.1 kB {error:.2%}",
        "1.weight 8x32 skipped 1.0 kB 1.0 kB",
        "all parameters 9.4 kB 2.3 kB",
    ]
    bt.quantize_model(model, "mxfp4", progress=True)
    assert "quantizing" in capsys.readouterr().err


def test_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Linear(64, 32, bias=False)
    assert bt.quantize_model(model, "q4_0").bytes_after == 32 * 36
    assert model(torch.empty(3, 64, device="meta")).shape == (3, 32)
