import copy
import itertools
import math
import random
import re

import gguf
import pytest
import torch
from torch import nn

import blocktensor as bt
from blocktensor._weights.knapsack import Option, cheapest

from ..checkpoints import foreign
from ..helpers import ROOT, assert_same_bits, assert_same_tensors, failure, run
from ..tiny_models import save_tiny_model, tiny_model


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_bytes((ROOT / "LICENSE").read_bytes()[:1100])
    return path


def bits_of(summary):
    rows = [row for row in summary.weights if row.format]
    return 8 * sum(row.bytes_after for row in rows) / sum(math.prod(row.shape) for row in rows)


def divergence(model, original, ids):
    with torch.no_grad():
        p, q = (each(ids).logits.log_softmax(-1) for each in (original, model))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_equals_trying_everything(seed):
    draw = random.Random(seed)
    lists = [[Option(draw.randint(1, 300), draw.random()) for _ in range(draw.randint(1, 4))] for _ in range(6)]
    every = [Option(*map(sum, zip(*each, strict=True))) for each in itertools.product(*lists)]
    budget = draw.randint(min(every).nbytes, max(every).nbytes)
    fitting = [each for each in every if each.nbytes <= budget]
    best = min([each for each in fitting if each.nbytes >= 0.99 * budget] or fitting, key=lambda each: each.cost)
    chosen = [options[index] for options, index in zip(lists, cheapest(lists, budget), strict=True)]
    assert tuple(map(sum, zip(*chosen, strict=True))) == pytest.approx(best)


def test_bits_go_to_the_weight_that_matters():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.quiet, self.loud = nn.Linear(256, 16), nn.Linear(256, 16)
            self.quiet.weight.data *= 10  # so its own errors are the larger ones

        def forward(self, x):
            return self.quiet(x) / 1000 + self.loud(x)

    summary = bt.quantize_model(Pair(), bits=5.57, calibration=torch.randn(500, 256))
    assert [row.format for row in summary.weights] == ["q2_k", "q8_0"]
    assert re.search(r"quiet.weight +16x256 +q2_k", str(summary))


@pytest.mark.covering
@pytest.mark.parametrize("kind", ["wide", "wide_moe", "gpt2"])
@pytest.mark.parametrize("bits", [3.3, 4.25, 6])
def test_a_model_ends_within_one_percent_under_its_budget(kind, bits, tmp_path):
    model = tiny_model(kind)
    options = {"skip": "0.*.down_proj", "overrides": {"1.*.o_proj": "nf4"}} if kind != "gpt2" else {}
    summary = bt.quantize_model(model, bits=bits, calibration=torch.randint(256, (4, 64)), **options)
    assert 0.99 * bits <= bits_of(summary) <= bits
    for row in summary.weights:
        weight = model.get_parameter(row.name)
        assert row.format == (weight.format.name if isinstance(weight, bt.BlockTensor) else None)
        assert (row.format == "nf4") == (row.name == "model.layers.1.self_attn.o_proj.weight")
        assert (row.format is None) == bool(re.search(r"\.0\..*down_proj|\.gate\.|wpe", row.name))
    model.save_pretrained(tmp_path)
    assert_same_tensors(bt.load_model(tmp_path).state_dict(), model.state_dict())


def test_a_budget_beats_one_format_of_its_size():
    original, ids = tiny_model("wide"), torch.randint(256, (16, 64))
    uniform, mixed = copy.deepcopy(original), copy.deepcopy(original)
    bt.quantize_model(mixed, bits=bits_of(bt.quantize_model(uniform, "q4_k", calibration=ids[:8])), calibration=ids[:8])
    assert divergence(mixed, original, ids[8:]) < divergence(uniform, original, ids[8:])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 2}, ValueError, r"2 bits per weight are out of reach .* use from 2\.63 to 8\.5$"),
        ({"bits": 16}, ValueError, r"use from 2\.63 to 8\.5$"),
        ({"bits": -1}, ValueError, "out of reach"),
        ({"bits": 1e308}, ValueError, "out of reach"),
        ({"bits": math.nan}, ValueError, "bits is nan"),
        ({"bits": "4"}, TypeError, "bits is '4'"),
        ({"bits": True}, TypeError, "bits is True"),
        ({}, TypeError, "neither a format nor bits"),
        ({"bits": 4, "format": "q4_0"}, ValueError, "give one of them"),
        ({"bits": 4, "block_size": 64}, ValueError, "a budget mixes formats"),
        ({"bits": 4.5}, ValueError, "cannot write its own samples"),
    ],
)
def test_bad_budgets(options, error, message):
    with pytest.raises(error, match=message):
        bt.quantize_model(model := nn.Linear(256, 8), **options)
    assert not isinstance(model.weight, bt.BlockTensor)


@pytest.mark.parametrize("kind", ["wide", pytest.param("wide_moe", marks=pytest.mark.slow)])
def test_a_budget_for_gguf(kind, text, tmp_path):
    folder = save_tiny_model(tmp_path / "in", kind)
    output = run("quantize", folder, tmp_path / "a.gguf", "--bits", 5.3, "--calibration", text)
    tensors = [each for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors if each.tensor_type.name != "F32"]
    bits = 8 * sum(each.n_bytes for each in tensors) / sum(each.n_elements for each in tensors)
    assert 0.99 * 5.3 <= bits <= 5.3
    assert f"take {bits:.3f} bits each" in output
    assert set(re.findall(r"note: (\w+) for", output)) == {each.tensor_type.name.lower() for each in tensors}
    assert {"token_embd.weight", "output.weight"} <= {each.name for each in tensors}
    assert "in place of" not in output
    assert re.search(r"use from 4\.\d+ to 8\.5", failure("quantize", folder, tmp_path / "b.gguf", "--bits", 3))
    assert not (tmp_path / "b.gguf").exists()


@pytest.mark.parametrize("kind", ["wide_moe", pytest.param("wide", marks=pytest.mark.slow)])
def test_a_budget_keeps_the_groups_that_vllm_fuses(kind, text, tmp_path):
    arguments = ("--bits", 6, "--calibration", text, "--to", "compressed-tensors")
    output = run("quantize", save_tiny_model(tmp_path / "in", kind), tmp_path / "out", *arguments)
    tensors, schemes = bt.load(tmp_path / "out"), {}
    for name, values in foreign.read_compressed_tensors(tmp_path / "out").items():
        assert_same_bits(tensors[name], values)
        group = re.sub(r"[qkv]_proj|gate_proj|up_proj|(?<=experts).*", "", name)
        schemes.setdefault(group, set()).add((tensors[name].format.name, tensors[name].block_size))
    assert all(len(each) == 1 for each in schemes.values())
    assert len(set.union(*schemes.values())) > 1
    assert 0.99 * 6 <= float(re.search(r"take (\S+) bits", output)[1]) <= 6


def test_the_command_needs_no_text_and_agrees_with_quantize_model(tmp_path):
    model = bt.load_model(folder := save_tiny_model(tmp_path / "in", "gpt2"))
    run("quantize", folder, tmp_path / "out", "--bits", 5)
    bt.quantize_model(model, bits=5)
    assert_same_tensors(bt.load_model(tmp_path / "out").state_dict(), model.state_dict())
