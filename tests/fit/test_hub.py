"""Hub names, against the same checkpoint on disk. The hub is a local server."""

import json
import shutil

import pytest
import torch
import transformers as tf
from huggingface_hub import constants

import blocktensor as bt
from blocktensor._checkpoint.files import hub as client

from ..checkpoints import packers
from ..helpers import assert_same_tensors, failure, run
from ..tiny_models import save_byte_tokenizer, tiny_model
from .hub import serving

NAME = "owner/model"
OUTAGES = {
    "offline": lambda hub, patch: patch.setattr(constants, "HF_HUB_OFFLINE", True),
    "without a token": lambda hub, patch: setattr(hub, "status", 401),
    "gated": lambda hub, patch: setattr(hub, "file_status", 403),
}
LAYOUTS = {
    "one file": lambda dense, out: run("quantize", dense, out, "--format", "mxfp4"),
    "shards": lambda dense, out: run("quantize", dense, out, "--format", "int8", "--max-shard-size", "200KB"),
    "ranks": lambda dense, out: run("shard", dense, out, "--ranks", 2),
    "gguf": lambda dense, out: run("quantize", dense, out, "--format", "q8_0", "--to", "gguf"),
    "gptq": lambda dense, out: packers.model(out),
}
TABLE = [
    ("Hugging Face hub", f"a model that transformers has cached, {' or '.join(OUTAGES)}", "works"),
    ("Hugging Face hub", f"revisions, and `inspect` without a download, for {', '.join(LAYOUTS)}", "works"),
]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as server:
        yield server


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    save_byte_tokenizer(folder)
    tiny_model("wide").save_pretrained(folder, max_shard_size="600KB")
    (folder / "LICENSE").write_text("transformers never asks for this")
    return folder


@pytest.mark.covering(outage=["offline"])
@pytest.mark.parametrize("outage", OUTAGES)
def test_what_transformers_has_cached_opens_without_the_hub(outage, hub, dense, monkeypatch):
    hub.publish(NAME, dense)
    tf.AutoModelForCausalLM.from_pretrained(NAME)
    OUTAGES[outage](hub, monkeypatch)
    assert_same_tensors(bt.load(NAME), bt.load(dense))
    assert run("inspect", NAME) == run("inspect", dense)
    assert "neither the hub nor its cache" in failure("inspect", f"{NAME}@v2")


@pytest.mark.covering(layout=["gguf"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_inspected_from_afar_then_downloaded_and_opened_offline(layout, hub, dense, tmp_path, monkeypatch):
    LAYOUTS[layout](dense, folder := tmp_path / "published")
    hub.publish(NAME, folder)
    # Smaller than these headers, as the real values are smaller than real ones.
    monkeypatch.setattr(client, "_PAGE", 256)
    monkeypatch.setattr(client.RemoteFile, "first_look", 512)
    expected = run("inspect", folder, "--json")
    assert run("inspect", NAME, "--json") == expected
    assert 0 < hub.sent < json.loads(expected)["total"]["bytes"] / 10
    assert not list((tmp_path / "cache").rglob("blobs/*"))

    assert_same_tensors(bt.load(NAME), bt.load(folder))
    hub.sent = 0
    assert run("inspect", NAME, "--json") == expected
    assert hub.sent == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_tensors(bt.load(NAME), bt.load(folder))


def test_revisions(hub, tmp_path, monkeypatch):
    commits = {}
    for value, revision in enumerate(["main", "v2", "refs/pr/3"]):
        bt.save({"a": torch.tensor([value])}, tmp_path / str(value))
        commits[revision] = hub.publish(NAME, tmp_path / str(value), revision)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert int(bt.load(NAME)["a"]) == 0
        assert int(bt.load(NAME, revision="v2")["a"]) == int(bt.load(f"{NAME}@{commits['v2']}")["a"]) == 1
        assert int(bt.load(f"{NAME}/model.safetensors@refs/pr/3")["a"]) == 2
    for name, revision, message in [
        (f"{NAME}@v2", "main", "give one of them"),
        (f"{NAME}@", None, "'' is no revision"),
        (tmp_path / "0", "v2", "only a model on the hub has revisions"),
    ]:
        with pytest.raises(ValueError, match=message):
            bt.load(name, revision=revision)


@pytest.mark.slow
def test_a_revision_of_a_model_with_a_stale_index_among_other_weights(hub, dense, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "published")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-00001-of-00009.safetensors"}}')
    (folder / "pytorch_model.bin").write_text("unwanted")
    hub.publish(NAME, folder, "v2")
    assert_same_tensors(bt.load_model(NAME, revision="v2").state_dict(), bt.load(dense))
    assert not list((tmp_path / "cache").rglob("*.bin"))


@pytest.mark.slow
def test_a_download_that_was_cut_short_is_not_called_damaged(hub, dense, tmp_path, monkeypatch):
    hub.publish(NAME, dense)
    bt.load(NAME)
    next((tmp_path / "cache").rglob("model-00002-*")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "neither the hub nor its cache gives it" in failure("inspect", NAME)
