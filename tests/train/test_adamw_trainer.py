"""`train.AdamW` as the optimizer of transformers' `Trainer`."""

import pytest
import torch
import transformers as tf

from blocktensor import train

from ..tiny_models import tiny_model
from .optimizers import assert_same, snapshot

IDS = torch.randint(3, 190, (4, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in IDS]


@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.float32), (4, torch.bfloat16)])
@pytest.mark.slow
def test_it_trains_and_resumes_exactly(tmp_path, bits, dtype):
    def trained(resume):
        settings = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2, "logging_steps": 2}
        trainer = tf.Trainer(
            tiny_model("llama", dtype=dtype),
            tf.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, report_to=[], **settings),
            train_dataset=DATA,
            optimizer_cls_and_kwargs=(train.AdamW, {"lr": 0.01, "state_bits": bits}),
        )
        trainer.train(resume)
        return trainer

    first = trained(None)
    losses = [entry["loss"] for entry in first.state.log_history if "loss" in entry]
    assert losses[-1] < 0.7 * losses[0]
    assert_same(snapshot(trained(str(tmp_path / "checkpoint-3")).optimizer), snapshot(first.optimizer))
