"""`Trainer` without peft, which trains the parameters that are still dense."""

import pytest
import torch
import transformers as tf
from torch import nn

import blocktensor as bt

from ..helpers import assert_same_parts, dense
from . import zoo
from .twins import quantized_names, with_twin

TABLE = [("transformers", "`Trainer` without peft: saving, resuming and loading the best model", "works")]
IDS = torch.randint(3, 190, (4, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in IDS]


class Wrapper(nn.Module):
    """A model that `Trainer` saves as a bare state dict."""

    def __init__(self, name):
        super().__init__()
        self.inner = zoo.build(name)

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids=input_ids, labels=labels).loss}


def train(model, folder, resume=None, **options):
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    arguments = tf.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[], **settings, **options)
    tf.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA).train(resume and str(resume))
    return model


def values(model):
    return {name: dense(each) for name, each in model.state_dict().items()}


@pytest.mark.parametrize("name", ["qwen2", "mixtral", "gemma3", "wrapper"])
@pytest.mark.slow
def test_training_resuming_and_the_best_model(name, tmp_path):
    def pair():
        model, twin = with_twin(lambda: Wrapper("llama") if name == "wrapper" else zoo.build(name))
        for key in quantized_names(model):
            twin.get_parameter(key).requires_grad_(False)
        if name == "qwen2":
            model.save_pretrained(tmp_path / "start")
            model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
        return model, twin

    (model, twin), start = pair(), pair()[0]
    train(model, tmp_path / "ours")
    torch.testing.assert_close(values(model), values(train(twin, tmp_path / "twin")), rtol=0, atol=2e-3)
    assert any(not torch.equal(each, values(start)[key]) for key, each in values(model).items())

    resumed = train(pair()[0], tmp_path / "resumed", tmp_path / "ours/checkpoint-2")
    torch.testing.assert_close(values(resumed), values(model), rtol=0, atol=0)

    # The loss falls, so calling a higher one better makes the first checkpoint the best.
    options = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
    best, halfway = train(pair()[0], tmp_path / "best", **options), tmp_path / "ours/checkpoint-2"
    expected = bt.load(halfway) if name == "wrapper" else bt.load_model(halfway).state_dict()
    torch.testing.assert_close(values(best), {key: dense(each) for key, each in expected.items()}, rtol=0, atol=0)
    for key in quantized_names(start):
        assert_same_parts(best.get_parameter(key), start.get_parameter(key))
