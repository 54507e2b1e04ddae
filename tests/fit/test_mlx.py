"""Models as mlx-lm itself converts them, against its own logits."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import blocktensor as bt
from blocktensor._checkpoint.reader import open_model
from blocktensor._models.files.whole import check_whole

from ..checkpoints.foreign import edit_config
from ..helpers import assert_same_tensors, failure, relative_error, run
from ..tiny_models import save_byte_tokenizer
from . import zoo

pytestmark = pytest.mark.filterwarnings("ignore:kv_b_proj is read as dense")

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_chunk_size": 16}
GRANITE = zoo.TEXT | MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 256}
GRANITE |= {"position_embedding_type": "rope"}
LFM2_MOE = zoo.TEXT | zoo.ROUTED | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
NEMOTRON = {key: value for key, value in zoo.HEADS.items() if key != "num_hidden_layers"}
NEMOTRON |= {"hybrid_override_pattern": "ME*", "mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 32}
NEMOTRON |= {"n_groups": 1, "n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 128, "chunk_size": 16}
MORE = {
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        zoo.MODELS["gemma3"][1] | {"text_config": zoo.HEADS | {"num_hidden_layers": 6}},
    ),
    "lfm2_moe": ("Lfm2MoeForCausalLM", LFM2_MOE),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", GRANITE | zoo.LOCAL),
    "granitemoehybrid_dense": ("GraniteMoeHybridForCausalLM", GRANITE | dict.fromkeys(zoo.LOCAL, 0)),
    "nemotron_h": ("NemotronHForCausalLM", NEMOTRON),
    "gpt_neox": ("GPTNeoXForCausalLM", zoo.SIZES | {"intermediate_size": 512}),
    "falcon_h1": ("FalconH1ForCausalLM", zoo.HEADS | MAMBA | {"mamba_d_ssm": 256}),
}
# mlx-lm reads configs as they are published, with keys that transformers no longer writes.
HYBRID = {"partial_rotary_factor": 0.25, "full_attention_interval": 2}
PUBLISHED = {
    "gemma3": {"vocab_size": 256},
    "lfm2": {"block_dim": 128, "block_ff_dim": 256},
    "qwen3_moe": {"head_dim": 32, "num_experts": 2},
    "qwen3_next": HYBRID,
    "qwen3_5": HYBRID,
    "gpt_neox": {"rotary_emb_base": 10000, "rotary_pct": 0.25},
    "granitemoehybrid": {"layer_types": GRANITE["layer_types"]},
    "granitemoehybrid_dense": {"layer_types": GRANITE["layer_types"]},
    "nemotron_h": {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3},
}
WORKING = {
    "Llama, Qwen2, Phi-3, Gemma 2 and 3": ["llama", "qwen2", "phi3", "gemma2", "gemma3"],
    "Mixtral, Qwen MoE, Granite MoE, gpt-oss, DeepSeek-V3": [
        *("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3")
    ],
    "Qwen3-Next, Qwen3.5, LFM2, Granite 4, Nemotron-H": [
        *("qwen3_next", "qwen3_5", "lfm2", "lfm2_moe", "granitemoehybrid", "granitemoehybrid_dense", "nemotron_h")
    ],
}
REFUSED = {
    "gpt_neox": ("GPT-NeoX", "stores it in a way that we do not know"),
    "falcon_h1": ("Falcon-H1", "MLX has multiplied Falcon-H1's constants into its weights"),
}
TABLE = [("mlx-lm", f"its files of {titles}", "works") for titles in WORKING] + [
    ("mlx-lm", f"its files of {title}", "refused: MLX rearranges the weights") for title, _ in REFUSED.values()
]


@pytest.fixture(autouse=True)
def more_models(monkeypatch):
    monkeypatch.setattr(zoo, "MODELS", zoo.MODELS | MORE)


def converted(name, folder, mode="affine", **options):
    """Write the model as mlx-lm does, and return MLX's model. Without a mode, it is not quantized."""
    mx = pytest.importorskip("mlx.core", reason="needs MLX, which runs on Linux and on Apple silicon")
    from mlx_lm import utils

    mx.disable_compile()  # on a CPU it would run the C++ compiler
    original = zoo.save(name, folder.with_name("original"))
    config = json.loads((original / "config.json").read_text())
    config |= {"rope_theta": (config.get("rope_parameters") or {}).get("rope_theta", 10000)} | PUBLISHED.get(name, {})
    if name == "gpt_oss":
        config["rope_scaling"] = config["rope_parameters"] = {"rope_type": "default", "rope_theta": 150000.0}
        tensors = load_file(original / "model.safetensors")  # mlx-lm takes the experts upright, as they are published
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            tensors[f"{key}.weight"] = tensors.pop(key).mT.contiguous()
        save_file(tensors, original / "model.safetensors")
    if name == "qwen3_5":  # it is published as the text part of a multimodal model
        config = {"model_type": name, "text_config": config, "architectures": ["Qwen3_5ForConditionalGeneration"]}
    (original / "config.json").write_text(json.dumps(config))
    model, config = utils.load_model(original)
    if mode:
        model, config = utils.quantize_model(model, config, 16 if mode == "nvfp4" else 32, 4, mode=mode, **options)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    save_byte_tokenizer(folder)
    return model


def mlx_logits(model):
    import mlx.core as mx

    return torch.tensor(model(mx.array(zoo.IDS)).astype(mx.float32).tolist())


def dense_twin(folder):
    model, report = tf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for names in WORKING.values() for name in names])
def test_a_family_loads_packed_and_converts_to_a_model_of_transformers(name, tmp_path):
    expected = mlx_logits(converted(name, folder := tmp_path / "mlx"))
    model = bt.load_model(folder)
    assert relative_error(zoo.logits(model), expected) < 1e-3
    experts = [each for key, each in model.named_parameters() if ".experts." in key and each.ndim == 3]
    assert all(isinstance(each, bt.BlockTensor) and each.block_size.count(1) == 2 for each in experts)
    run("convert", folder, tmp_path / "dense", "--to", "dense")
    assert relative_error(zoo.logits(dense_twin(tmp_path / "dense")), expected) < 1e-3
    bt.save(bt.load(folder), tmp_path / "ours")
    assert relative_error(zoo.logits(bt.load_model(tmp_path / "ours")), expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mode"), [("qwen3_next", None), ("gpt_oss", "mxfp4"), ("mixtral", "nvfp4")])
def test_other_modes(name, mode, tmp_path):
    expected = mlx_logits(converted(name, tmp_path / "mlx", mode))
    assert relative_error(zoo.logits(bt.load_model(tmp_path / "mlx")), expected) < 1e-3
    run("convert", tmp_path / "mlx", tmp_path / "dense", "--to", "dense")
    assert relative_error(zoo.logits(dense_twin(tmp_path / "dense")), expected) < 1e-3


@pytest.mark.slow
def test_nvfp4_with_an_outer_scale_for_each_expert(tmp_path):
    mx = pytest.importorskip("mlx.core", reason="needs MLX, which runs on Linux and on Apple silicon")
    theirs = converted("mixtral", tmp_path / "mlx", "nvfp4", global_scale=True).layers[0].block_sparse_moe.switch_mlp
    ours, down = bt.load_model(tmp_path / "mlx").model.layers[0].mlp.experts.down_proj, theirs.down_proj
    for index, expert in enumerate(ours):
        parts = {"scales": down.scales[index], "global_scale": down.global_scale[index]}
        expected = mx.dequantize(down.weight[index], **parts, mode="nvfp4", dtype=mx.float32)
        torch.testing.assert_close(expert.dequantize(), torch.tensor(expected.tolist()), rtol=1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_a_family_that_cannot_be_restored_is_refused(name, tmp_path):
    converted(name, tmp_path / "mlx")
    for command, *options in (["convert", "--to", "dense"], ["quantize", "--format", "int8"]):
        assert REFUSED[name][1] in failure(command, tmp_path / "mlx", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("count", [2, 5])
def test_the_index_of_the_original_model_is_ignored(count, tmp_path):
    tensors = {name: torch.randn(4) for name in "abcd"}
    for number, names in enumerate(["ab", "cd"], 1):
        own = {name: tensors[name] for name in names}
        save_file(own, tmp_path / f"model-0000{number}-of-00002.safetensors", {"format": "mlx"})
    stale = {name: f"model-0000{number % 2 + 1}-of-0000{count}.safetensors" for number, name in enumerate("abcxy")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": stale}))
    assert_same_tensors(bt.load(tmp_path), tensors)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors: the file is missing" in failure("inspect", tmp_path)


@pytest.mark.slow
def test_a_vision_tower_with_its_channels_last(tmp_path):
    """mlx-vlm keeps the tower of a multimodal model."""
    folder = shutil.copytree(zoo.save("gemma3", tmp_path / "original"), tmp_path / "mlx")
    tensors = load_file(folder / "model.safetensors")
    (name,) = (name for name, each in tensors.items() if each.ndim == 4)
    save_file(
        tensors | {name: tensors[name].movedim(1, -1).contiguous()}, folder / "model.safetensors", {"format": "mlx"}
    )
    run("convert", folder, tmp_path / "dense", "--to", "dense")
    assert_same_tensors(bt.load(tmp_path / "dense"), tensors)
    edit_config(folder, model_type="unheard_of")
    with pytest.warns(UserWarning, match="MLX may have rearranged"):
        check_whole(open_model(folder))
