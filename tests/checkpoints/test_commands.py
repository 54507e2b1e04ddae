"""quantize, shard, merge and inspect, and the files that people really have."""

import codecs
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import blocktensor as bt
from blocktensor._checkpoint.files import progress
from blocktensor._checkpoint.safetensors import stored

from ..helpers import FORMATS, assert_same_bits, assert_same_parts, assert_same_tensors, contents, failure, run
from ..tiny_models import CONFIGS, save_tiny_model, tiny_model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: tmp_path_factory.mktemp(f"a modèl {kind}") for kind in CONFIGS}


@pytest.fixture
def folder(folders):
    def saved(kind="llama"):
        if not list(folders[kind].iterdir()):
            save_tiny_model(folders[kind], kind)
        return folders[kind]

    return saved


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("llama", name) for name in FORMATS), ("gpt2", "nvfp4"), ("gpt_oss", "nvfp4"), ("qwen3_moe", "mxfp4")],
)
def test_quantize_gives_what_quantize_model_gives(kind, name, folder, tmp_path):
    skip = "h.0.mlp" if kind == "gpt2" else "layers.0.self_attn"
    run("quantize", folder(kind), tmp_path, "--format", name, "--skip", skip)
    expected = tiny_model(kind)
    bt.quantize_model(expected, name, skip=skip)
    assert_same_tensors(bt.load_model(tmp_path).state_dict(), expected.state_dict())
    written, original = contents(tmp_path), contents(folder(kind))
    assert written.keys() == original.keys()
    assert written["tokenizer.json"] == original["tokenizer.json"]


def test_quantize_options(folder, tmp_path):
    run(
        "quantize",
        folder(),
        tmp_path / "a",
        "--format",
        "mxfp4",
        "--block-size",
        "8x16",
        "--scale-rule",
        "rceil",
        "--skip",
        "lm_head",
    )
    tensors, dense, name = bt.load(tmp_path / "a"), bt.load(folder()), "model.layers.0.mlp.up_proj.weight"
    assert_same_parts(tensors[name], bt.quantize(dense[name], "mxfp4", block_size=(8, 16), scale_rule="rceil"))
    assert type(tensors["model.embed_tokens.weight"]) is torch.Tensor  # tied to the head
    assert "already quantized" in run("quantize", tmp_path / "a", tmp_path / "b", "--format", "q8_0")
    assert "no weight to quantize" in failure("quantize", folder(), tmp_path / "c", "--format", "q8_0", "--skip", "*")
    assert "unknown format 'fp3'" in failure("quantize", folder(), tmp_path / "c", "--format", "fp3")


@pytest.mark.slow
def test_quantize_a_bare_file_without_transformers(tmp_path):
    save_file(
        {"w": torch.randn(8, 64), "b": torch.randn(8), "ids": torch.ones(2, 2).long()}, tmp_path / "in.safetensors"
    )
    script = (
        "import sys; sys.modules['transformers'] = None; from blocktensor_cli import main; "
        "sys.exit(main(['quantize', 'in.safetensors', 'out.safetensors', '--format', 'nvfp4']))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    dense = load_file(tmp_path / "in.safetensors")
    assert_same_tensors(
        bt.load(tmp_path / "out.safetensors"), dense | {"w": bt.quantize(dense["w"], "nvfp4", scale_rule="search")}
    )


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("llama", name) for name in ("mxfp4", "nvfp4", "mxfp6_e2m3", "fp8", "fp8_block", "uint8", "int4", "bfp2")),
        *((kind, name) for kind in ("gpt_oss", "qwen3_moe") for name in ("nvfp4", "fp8_block")),
        ("wide", "q4_0"),
        ("qwen2", None),
    ],
)
def test_shard_to_4_then_3_then_merge_gives_the_original_bytes(kind, name, folder, tmp_path):
    whole = tmp_path / "whole"
    run("quantize", folder(kind), whole, "--format", name) if name else run(
        "convert", folder(kind), whole, "--to", "dense"
    )
    run("shard", whole, tmp_path / "4", "--ranks", 4)
    run("shard", tmp_path / "4", tmp_path / "3", "--ranks", 3)
    run("merge", tmp_path / "3", tmp_path / "merged")
    assert contents(tmp_path / "merged") == contents(whole)
    run("shard", whole, tmp_path / "direct", "--ranks", 3)
    assert contents(tmp_path / "direct") == contents(tmp_path / "3")
    assert len(list((tmp_path / "3").glob("*.safetensors"))) == 3

    last, tensors = bt.load(tmp_path / "3/rank-00002-of-00003.safetensors"), bt.load(whole)
    key = [key for key in tensors if "down_proj" in key and "bias" not in key][-1]
    expected = tensors[key].chunk(3, 1)[2]
    assert_same_bits(last[key], expected)
    assert name is None or last[key].phase == expected.phase != (0,) * expected.ndim or kind == "qwen3_moe"


def test_stacked_gate_and_up_merge_to_their_own_grid(tmp_path):
    model = tiny_model("qwen3_moe")
    bt.quantize_model(model, "fp8_block")
    bt.save(model.state_dict(), tmp_path / "whole", config=model.config.to_dict())
    run("shard", tmp_path / "whole", tmp_path / "5", "--ranks", 5)
    run("merge", tmp_path / "5", tmp_path / "merged")
    assert contents(tmp_path / "merged") == contents(tmp_path / "whole")


def test_more_ranks_than_rows(folder, tmp_path):
    run("quantize", folder(), tmp_path / "whole", "--format", "mxfp4")
    run("shard", tmp_path / "whole", tmp_path / "many", "--ranks", 100)
    assert_same_tensors(bt.load(tmp_path / "many"), bt.load(tmp_path / "whole"))


def test_shards_that_do_not_belong_together(folder, tmp_path):
    for name in ("mxfp4", "nvfp4"):
        run("quantize", folder(), tmp_path / name, "--format", name)
        run("shard", tmp_path / name, tmp_path / f"{name}-2", "--ranks", 2)
    first, second = (tmp_path / f"mxfp4-2/rank-0000{rank}-of-00002.safetensors" for rank in (0, 1))
    arguments = ("merge", first.parent, tmp_path / "out")
    shutil.copy(tmp_path / "nvfp4-2" / second.name, second)
    assert "use the files of one run of shard" in failure(*arguments)
    shutil.copy(first, second)
    assert "it is rank 0 of 2, unlike its name" in failure(*arguments)
    second.unlink()
    assert f"{second}: the file is missing" in failure(*arguments)
    assert "not a folder that shard wrote" in failure("merge", tmp_path / "mxfp4", tmp_path / "out")
    assert "no tensor-parallel plan" in failure("shard", folder("gpt2"), tmp_path / "out", "--ranks", 2)


def test_inspect_reads_no_tensor(folder, tmp_path, monkeypatch):
    run("quantize", folder(), tmp_path, "--format", "mxfp4", "--max-shard-size", "30kB")
    monkeypatch.setattr(stored.Stored, "read", lambda self: pytest.fail("it read a tensor"))
    report = json.loads(run("inspect", tmp_path, "--json"))
    assert (report["convention"], len(report["files"])) == ("blocktensor", 3)
    assert report["total"]["weights"] == sum(each.numel() for each in tiny_model("llama").parameters())
    assert report["formats"]["float32"] == {"tensors": 5, "weights": 320, "bytes": 1280, "bits_per_weight": 32}
    lines = [" ".join(line.split()) for line in run("inspect", tmp_path).splitlines()]
    assert "model.embed_tokens.weight mxfp4 256x64 1x32 4.25" in lines


def test_names_from_a_file_stay_text(tmp_path):
    bt.save({"a\x1b[2J\nb": torch.ones(1)}, tmp_path)
    assert run("inspect", tmp_path).splitlines()[1].startswith("a\\x1b[2J b ")


def test_long_commands_show_progress(folder, tmp_path, monkeypatch, capsys):
    run("convert", folder(), tmp_path / "quick")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    run("convert", folder(), tmp_path / "long")
    assert "writing" in capsys.readouterr().err


def test_a_folder_as_people_have_it(folder, tmp_path):
    """The hub's cache of links, in shards, edited on Windows, among other files."""
    run("quantize", folder(), tmp_path / "plain", "--format", "nvfp4", "--max-shard-size", "20kB")
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots/d é [1]").mkdir(parents=True)
    for index, (name, data) in enumerate(contents(tmp_path / "plain").items()):
        data = codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n") if name.endswith(".json") else data
        (blobs / str(index)).write_bytes(data)
        (snapshot / name).symlink_to(f"../../blobs/{index}")
    for name in ("consolidated.safetensors", "._model.safetensors", "pytorch_model.bin", "README.md", "other.gguf"):
        (snapshot / name).write_text("junk")
    (snapshot / "modeling_own.py").write_text("raise SystemExit('code from the checkpoint ran')")
    (snapshot / "original").mkdir()
    assert_same_tensors(bt.load(snapshot), bt.load(tmp_path / "plain"))
    texts = [
        run("generate", each, "--max-new-tokens", 5).partition("\n\nsize")[0] for each in (snapshot, tmp_path / "plain")
    ]
    assert texts[0] == texts[1]
    run("convert", snapshot, tmp_path / "out")
    assert {"README.md", "pytorch_model.bin", "other.gguf"} & contents(tmp_path / "out").keys() == {"README.md"}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight.format.name == "nvfp4"
    (blobs / "a.gguf").touch()
    assert "would replace the input" in failure("convert", snapshot, blobs, "--overwrite")


def test_a_hub_name(hub_model):
    tensors = bt.load(hub_model)
    assert (tensors.convention, tensors.config["model_type"], len(tensors)) == ("dense", "llama", 272)
    assert_same_bits(bt.load(f"{hub_model}/model.safetensors")["model.norm.weight"], tensors["model.norm.weight"])
