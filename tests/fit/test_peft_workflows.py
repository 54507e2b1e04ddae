"""What users do with peft beyond one adapter's life: `Trainer`, several adapters, tied weights and optimizers."""

import copy
import io
import warnings

import accelerate
import peft
import pytest
import torch
import transformers as tf
from torch import nn

import blocktensor as bt

from ..tiny_models import logits, tiny_model
from .twins import quantized_names, with_twin

TABLE = [
    ("peft", "`Trainer` saves, resumes and loads the best adapter", "works"),
    ("peft", "transformers' `add_adapter` and `load_adapter`", "works"),
    (
        "peft",
        "`PeftModel.from_pretrained` onto a model that is offloaded to disk",
        "refused: peft renames the file's tensors; offload after loading the adapter",
    ),
    ("torch.optim", "A step on a quantized parameter", "works, and warns that it rounds"),
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pair(kind="llama", **options):
    return with_twin(lambda: tiny_model(kind, **options))


def lora(targets=("q_proj", "down_proj"), **options):
    torch.manual_seed(1)
    return peft.LoraConfig(r=4, target_modules=list(targets), **options)


def disturb(model):
    """Stands in for training."""
    torch.manual_seed(2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn(parameter.shape)
    return model.eval()


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_step_on_a_quantized_parameter_warns(optimizer):
    layer = nn.Linear(32, 4)
    bt.quantize_model(layer, "q4_0")
    optimizer = optimizer(layer.parameters())
    layer(torch.ones(32)).sum().backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()  # the weight is frozen
    layer.requires_grad_()
    with pytest.warns(UserWarning, match=r"\.step: .* \(4, 32\) is quantized to q4_0.*train an adapter") as caught:
        optimizer.step(lambda: layer(torch.ones(32)).sum().backward())
    assert caught[0].filename == __file__


@pytest.mark.slow
@pytest.mark.parametrize("init", ["pissa", "olora"])
@pytest.mark.parametrize(("kind", "targets"), [("llama", ["q_proj", "down_proj"]), ("gpt2", ["c_attn", "c_proj"])])
def test_a_start_that_changes_the_weight_keeps_it_packed(kind, targets, init):
    base, twin = pair(kind)
    expected, count = logits(base), len(quantized_names(base))
    model, twin = (peft.get_peft_model(each, lora(targets, init_lora_weights=init)).eval() for each in (base, twin))
    close(logits(model), expected)
    for each in (model, twin):
        each.add_adapter("second", lora(targets, init_lora_weights=init))
        each.base_model.set_adapter(["default", "second"])
    assert len(quantized_names(model)) == count
    close(logits(model.eval()), expected)
    torch.save(model, file := io.BytesIO())
    close(logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), expected)
    residual, expected = model.unload(), twin.unload()
    assert residual.state_dict().keys() == expected.state_dict().keys()
    close(logits(residual), logits(expected))


@pytest.mark.slow
def test_pissa_in_bfloat16_stays_packed():
    model = pair(dtype=torch.bfloat16)[0]
    expected, count = logits(model).float(), len(quantized_names(model))
    model = peft.get_peft_model(model, lora(init_lora_weights="pissa"))
    assert len(quantized_names(model)) == count
    assert (logits(model) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.slow
def test_pissa_converts_to_a_plain_adapter_for_the_quantized_base(tmp_path):
    model = peft.get_peft_model(pair()[0], lora(init_lora_weights="pissa"))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    expected = logits(disturb(model))
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    close(logits(peft.PeftModel.from_pretrained(pair()[0], tmp_path / "plain")), expected)


@pytest.mark.slow
@pytest.mark.parametrize("second", ["lora", "dora", "loha"])
def test_several_merged_adapters_unmerge_to_the_packed_weight(second):
    models = []
    for base in pair():
        model = peft.get_peft_model(base, lora(use_dora=second == "dora"), mixed=second == "loha")
        loha = peft.LoHaConfig(target_modules=["q_proj"], init_weights=False)
        model.add_adapter("b", loha if second == "loha" else lora(["q_proj", "v_proj"], use_dora=second == "dora"))
        model.base_model.set_adapter(["default", "b"])
        models.append(disturb(model))
    model, twin = models
    expected, names = logits(model), quantized_names(model)
    for each in models:
        each.base_model.merge_adapter(["default"])
        each.base_model.merge_adapter(["b"])
    close(logits(model), logits(twin))
    model = copy.deepcopy(model).double()
    model.base_model.unmerge_adapter()
    assert quantized_names(model) == names
    close(logits(model).float(), expected)


def test_a_failed_merge_and_a_disabled_adapter_leave_the_weight_packed():
    model = nn.Sequential(nn.Linear(32, 8))
    bt.quantize_model(model, "q4_0")
    weight, model = model[0].weight, peft.get_peft_model(model, lora(["0"], init_lora_weights=False))
    layer = model.base_model.model[0]
    model.merge_adapter()
    with model.disable_adapter():
        model(torch.ones(32))
    assert layer.weight is weight
    layer.lora_B["default"].weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaNs"):
        model.merge_adapter(safe_merge=True)
    assert layer.weight is weight


def test_a_users_own_layer_merges_without_rounding():
    class Shifting(nn.Module, peft.tuners.tuners_utils.BaseTunerLayer):
        def merge(self):
            self.base_layer.weight.data += 1e-3
            self.merged_adapters = ["default"]

    layer = Shifting()
    layer.base_layer = nn.Linear(32, 8)
    bt.quantize_model(layer.base_layer, "q4_0")
    expected = layer.weight + 1e-3
    layer.merge()
    assert torch.equal(layer.weight, expected)


@pytest.mark.slow
def test_lora_on_multihead_attention():
    torch.manual_seed(0)
    twin, x = nn.TransformerEncoderLayer(32, 2, 32, dropout=0), torch.randn(5, 1, 32)
    model = copy.deepcopy(twin)
    for name in ("in_proj_weight", "out_proj.weight"):
        owner, _, leaf = f"self_attn.{name}".rpartition(".")
        weight = bt.quantize(model.self_attn.get_parameter(name).detach(), "q4_0")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(weight, requires_grad=False))
        twin.self_attn.get_parameter(name).data = weight.dequantize()
    results = []
    for each in (model, twin):
        each = peft.get_peft_model(each, lora(["self_attn"], init_lora_weights=False))
        (output := each(x))[..., 0].sum().backward()
        results.append([output, *(p.grad for p in each.parameters() if p.requires_grad)])
    close(*results)
    assert len(quantized_names(model)) == 2


TIED = {
    "modules_to_save": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "head": {"modules_to_save": ["lm_head"]},
    "tokens": {"trainable_token_indices": [5, 17]},
    "lora": {"targets": ["embed_tokens"], "ensure_weight_tying": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", TIED)
@pytest.mark.parametrize("low_cpu_mem_usage", [False, True])
def test_tied_embeddings(case, low_cpu_mem_usage, tmp_path):
    model, twin = (disturb(peft.get_peft_model(each, lora(**TIED[case]))) for each in pair())
    close(expected := logits(model), logits(twin))
    model.save_pretrained(tmp_path / "adapter")
    ours, theirs = (
        peft.PeftModel.from_pretrained(each, tmp_path / "adapter", low_cpu_mem_usage=low_cpu_mem_usage)
        for each in pair()
    )
    close(logits(ours), logits(theirs))
    assert quantized_names(ours) == quantized_names(model)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    close(logits(bt.load_model(tmp_path / "merged")), expected)


@pytest.mark.slow
def test_an_adapter_that_brings_its_own_embedding_is_not_rounded(tmp_path):
    disturb(peft.get_peft_model(tiny_model("llama"), lora(["embed_tokens"]))).save_pretrained(tmp_path)
    model, twin = (peft.PeftModel.from_pretrained(each, tmp_path) for each in pair())
    assert torch.equal(model.get_input_embeddings().weight, tiny_model("llama").get_input_embeddings().weight)
    close(logits(model), logits(twin))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["lm_head"]}, {"targets": ["embed_tokens"]}, {"init_lora_weights": "pissa"}]
)
def test_transformers_own_adapter_methods(options, tmp_path):
    models = pair("qwen2")
    for name, each in zip(("ours", "theirs"), models, strict=True):
        each.add_adapter(lora(**options))
        disturb(each).save_pretrained(tmp_path / name)
    close(logits(models[0]), logits(models[1]))
    loaded = pair("qwen2")
    for name, each in zip(("ours", "theirs"), loaded, strict=True):
        each.load_adapter(str(tmp_path / name))
    close(logits(loaded[0]), logits(loaded[1]))
    assert not torch.allclose(logits(loaded[0]), logits(pair("qwen2")[0]), atol=0.01)


@pytest.mark.slow
def test_an_adapter_is_loaded_before_the_model_goes_to_disk(tmp_path):
    base = pair("qwen2")[0]
    base.save_pretrained(tmp_path / "base")
    model = disturb(peft.get_peft_model(base, lora()))
    model.save_pretrained(tmp_path / "adapter")
    places = {"model": "disk", "lm_head": "cpu"}
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map=places, offload_folder=tmp_path / "a")
    with pytest.raises(ValueError, match=r"offloaded to disk.*accelerate\.disk_offload"):
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(bt.load_model(tmp_path / "base"), tmp_path / "adapter")
    close(logits(accelerate.disk_offload(loaded, tmp_path / "b", "cpu")), logits(model))


def trainer(model, folder, options):
    ids = torch.randint(256, (8, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in ids]
    arguments = tf.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        learning_rate=0.02,
        optim="sgd",
        use_cpu=True,
        save_steps=2,
        eval_steps=2,
        eval_strategy="steps",
        report_to=[],
        disable_tqdm=True,
        # The worst loss counts as the best, so that the best checkpoint is not the last.
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
    )
    return tf.Trainer(peft.get_peft_model(model, lora(**options)), arguments, train_dataset=data, eval_dataset=data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora", "use_dora": True},
    ],
)
def test_trainer_saves_resumes_and_loads_the_best_adapter(options, tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path / "dense")
    config = bt.BlockTensorConfig("q4_0")

    def load():
        return tf.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config)

    twin = tiny_model("qwen2")
    twin.load_state_dict(load().state_dict())
    ours, resumed = trainer(load(), tmp_path / "ours", options), trainer(load(), tmp_path / "resumed", options)
    theirs, names = trainer(twin, tmp_path / "theirs", options), quantized_names(ours.model)
    ours.train()
    theirs.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "ours/checkpoint-2"))
    assert ours.state.best_model_checkpoint.endswith("checkpoint-2")
    close(logits(ours.model.eval()), logits(theirs.model.eval()))
    assert quantized_names(ours.model) == quantized_names(resumed.model) == names
    last = [peft.load_peft_weights(str(tmp_path / name / "checkpoint-4")) for name in ("ours", "resumed")]
    torch.testing.assert_close(*last)
