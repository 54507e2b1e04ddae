"""Each of peft's methods on a quantized model, beside the same calls on its dense twin."""

import copy
import warnings
from functools import cache

import peft
import pytest
import torch
import transformers as tf
from peft.tuners.lora import astra, corda
from peft.tuners.lora.config import AstraConfig, CordaConfig
from safetensors.torch import load_file

import blocktensor as bt

from .twins import quantized_names, with_twin

IDS = torch.tensor([[4, 31, 57, 9, 20, 58, 13]])
LLAMA = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "pad_token_id": 0}
LLAMA |= {"num_attention_heads": 2, "initializer_range": 0.1, "attention_bias": True, "mlp_bias": True}
TARGETS = {"target_modules": ["v_proj", "down_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
RANKED = "Deft Delora Glora Gralora Hira HRA Lily LoHa LoKr Miss Peanut Psoft Pvera RandLora Vera"

# By name: the config's class without "Config", and its arguments.
METHODS = {name: (name, TARGETS | {"r": 8}) for name in RANKED.split()} | {
    "AdaLora": ("AdaLora", TARGETS | {"total_step": 10}),
    "AdaptionPrompt": ("AdaptionPrompt", {"adapter_len": 3, "adapter_layers": 1, "task_type": "CAUSAL_LM"}),
    "Beft": ("Beft", TARGETS),
    "BOFT": ("BOFT", TARGETS),
    "C3A": ("C3A", TARGETS | {"block_size": 16}),
    "Cartridge": ("Cartridge", PROMPT),
    "FourierFT": ("FourierFT", TARGETS | {"n_frequency": 50, "scaling": 5.0}),
    "Frod": ("Frod", TARGETS | {"progressbar": False}),
    "IA3": ("IA3", TARGETS | {"feedforward_modules": ["down_proj"]}),
    "LNTuning": ("LNTuning", {"target_modules": ["input_layernorm", "v_proj"]}),
    "OFT": ("OFT", TARGETS | {"oft_block_size": 8}),
    "OSF": ("OSF", TARGETS | {"effective_rank": 8}),
    "Paca": ("Paca", TARGETS | {"random_seed": 0}),
    "Shira": ("Shira", TARGETS | {"r": 4, "random_seed": 0}),
    "Poly": ("Poly", TARGETS | {"task_type": "CAUSAL_LM"}),
    "PrefixTuning": ("PrefixTuning", PROMPT),
    "PromptEncoder": ("PromptEncoder", PROMPT | {"encoder_hidden_size": 16}),
    "PromptTuning": ("PromptTuning", PROMPT | {"prompt_tuning_init": "SAMPLE_VOCAB"}),
    "MultitaskPromptTuning": ("MultitaskPromptTuning", PROMPT),
    "CPT": ("CPT", {"task_type": "CAUSAL_LM", "cpt_token_ids": [3, 5, 7], "cpt_tokens_type_mask": [1, 2, 3]}),
    "Road": ("Road", TARGETS | {"group_size": 16}),
    "Shadow": ("Shadow", {"task_type": "CAUSAL_LM"}),
    "Supertuning": ("Supertuning", TARGETS | {"sparsity": 0.9}),
    "TinyLora": ("TinyLora", TARGETS),
    "TrainableTokens": ("TrainableTokens", {"token_indices": [4, 9]}),
    "UniLora": ("UniLora", TARGETS),
    "VBLoRA": ("VBLoRA", TARGETS | {"vector_length": 16, "num_vectors": 8}),
    "WaveFT": ("WaveFT", TARGETS | {"n_frequency": 50, "scaling": 2.0}),
}
STARTS = "gaussian olora pissa pissa_niter_4 corda astra lora_ga orthogonal mica nora"
LORA = {name: {"init_lora_weights": name} for name in STARTS.split()} | {
    "lora": {},
    "dora": {"use_dora": True},
    "velora": {"velora_config": peft.VeloraConfig(num_groups=4)},
    "monteclora": {"monteclora_config": peft.MontecloraConfig()},
    "bdlora": {"use_bdlora": peft.BdLoraConfig(["v_proj"], ["down_proj"], nblocks=2)},
    "alora": {"alora_invocation_tokens": [57, 9], "task_type": "CAUSAL_LM"},
    "kasa": {"kasa_config": peft.KasaConfig()},
    "dora with pissa": {"use_dora": True, "init_lora_weights": "pissa"},
    "replicated layers": {"layer_replication": [(0, 1), (0, 1)]},
    "modules_to_save": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "classifier": {"task_type": "SEQ_CLS"},
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "trainable_token_indices": {"trainable_token_indices": [4, 9]},
    "target_parameters": {"target_modules": [], "target_parameters": ["v_proj.weight"]},
}
LORA["corda"]["corda_config"], LORA["astra"]["astra_config"] = CordaConfig(), AstraConfig()
LORA["lora_ga"]["lora_ga_config"] = peft.LoraGAConfig()
CASES = METHODS | {name: ("Lora", TARGETS | {"r": 4} | options) for name, options in LORA.items()}
MAKE_DENSE = ("kasa", "dora with pissa")
NOT_SWEPT = {"XLORA", "ADAMSS"}  # one mixes adapters that have already been trained, and one needs scikit-learn
FAST = ["lora", "pissa", "modules_to_save", "embedding and head", "IA3"]
FIRST_GRADIENTS = {}

TABLE = [
    ("peft", f"LoRA and {len(METHODS)} other methods: training, saving, merging and unmerging", "works"),
    ("peft", "DoRA; PiSSA, OLoRA, CorDA, LoRA-GA and other initializations", "works"),
    ("peft", "`modules_to_save`, classifier heads, trainable tokens, adapters on the embedding or head", "works"),
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@cache
def _pair(class_name):
    def make():
        torch.manual_seed(0)
        return getattr(tf, class_name)(tf.LlamaConfig(**LLAMA)).eval()

    return with_twin(make)


def pair(case):
    return copy.deepcopy(_pair("LlamaForSequenceClassification" if case == "classifier" else "LlamaForCausalLM"))


def run(model, case):
    torch.manual_seed(2)
    extra = {"task_ids": torch.tensor([0])} if case in ("Poly", "MultitaskPromptTuning") else {}
    return model(input_ids=IDS, labels=torch.tensor([1]) if case == "classifier" else IDS, **extra)


def logits(model, case):
    with torch.no_grad():
        return run(model.eval(), case).logits


def adapted(model, case):
    kind, options = CASES[case]
    config = getattr(peft, f"{kind}Config")(**copy.deepcopy(options))
    torch.manual_seed(1)
    if case == "lora_ga":
        peft.preprocess_loraga(model, config, lambda: model(IDS, labels=IDS).loss.backward())
        # The last bit of a gradient can flip the sign of a singular vector, so all models get the first one's.
        for name, module in model.named_modules():
            if (gradient := getattr(module, "_peft_loraga_grad", None)) is not None:
                module._peft_loraga_grad = FIRST_GRADIENTS.setdefault(name, gradient).clone()
                torch.testing.assert_close(gradient, module._peft_loraga_grad)
    elif case in ("corda", "astra"):
        prepare = corda.preprocess_corda if case == "corda" else astra.preprocess_astra
        prepare(model, config, run_model=lambda: model(torch.randint(64, (1, 200))))
    return peft.get_peft_model(model, config)


def train(model, case):
    """Plain gradient steps of a fixed length. Adam would blow up the rounding noise in gradients near zero."""
    parameters = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=1)
    for _ in range(2):
        run(model, case).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        optimizer.zero_grad()


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-4)


def packed(model):
    return {name: each for name, each in model.named_parameters() if isinstance(each, bt.BlockTensor)}


def can(action):
    """Some methods cannot merge or unmerge, whatever the weights."""
    try:
        action()
    except (NotImplementedError, TypeError, ValueError):
        return False
    return True


def test_the_sweep_has_every_method():
    swept = {getattr(peft, f"{kind}Config") for kind, _ in CASES.values()}
    assert {kind.value for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items() if config not in swept} == NOT_SWEPT


@pytest.mark.covering(case=FAST)
@pytest.mark.parametrize("case", CASES)
def test_a_method_does_what_it_does_on_the_twin(case, tmp_path):
    base, twin = pair(case)
    count = len(quantized_names(base))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, twin = adapted(base, case), adapted(twin, case)
    weights = packed(model)
    assert any("have become dense" in str(each.message) for each in caught) == (case in MAKE_DENSE)
    assert len(weights) >= count - 2 * (case in MAKE_DENSE)
    assert not any(each.requires_grad for each in weights.values())
    close(start := logits(model, case), logits(twin, case))

    values = [each.dequantize() for each in weights.values()]
    for each in (model, twin):
        train(each, case)
    assert all(map(torch.equal, weights.values(), values))
    trained = logits(model, case)
    close(trained, logits(twin, case))
    assert not torch.allclose(trained, start, atol=1e-6)

    for name, each in {"ours": model, "theirs": twin}.items():
        each.save_pretrained(tmp_path / name)
    ours, theirs = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys()
    assert not any(isinstance(each, bt.BlockTensor) for each in ours.values())
    if case not in ("corda", "astra", "lora_ga"):  # peft loads these only after they are converted to plain LoRA
        loaded = []
        for each in pair(case):
            torch.manual_seed(1)
            loaded.append(peft.PeftModel.from_pretrained(each, tmp_path / "ours"))
        close(logits(loaded[0], case), trained)
        close(logits(loaded[1], case), trained)
        assert packed(loaded[0]).keys() == weights.keys()

    if not can(twin.merge_adapter):
        assert not can(model.merge_adapter)
        assert packed(model).keys() == weights.keys()
        return
    model.merge_adapter()
    # Replicated dense layers share their memory, so peft merges both adapters into each.
    close(merged := logits(model, case), trained if case == "replicated layers" else logits(twin, case))
    if can(twin.unmerge_adapter):
        model.unmerge_adapter()
        assert {name: id(each) for name, each in packed(model).items()} == {k: id(v) for k, v in weights.items()}
        close(logits(model, case), trained)
    model = model.merge_and_unload()
    assert model.state_dict().keys() == twin.merge_and_unload().state_dict().keys()
    with torch.no_grad():
        close(model(IDS).logits, merged)
