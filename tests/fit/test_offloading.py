"""accelerate's offloading and device maps."""

import accelerate
import pytest
import torch
import transformers as tf

import blocktensor as bt

from ..helpers import assert_same_tensors
from . import zoo
from .twins import assert_same_logits, quantized_names, with_twin

TABLE = [
    ("accelerate", "`cpu_offload`, `disk_offload`, `dispatch_model` and `load_checkpoint_and_dispatch`", "works"),
    ("transformers", "`device_map`, with offloading to disk, and saving such a model", "works"),
    ("accelerate", "`quantize_model` on a model that is already offloaded", "refused: quantize first, or on load"),
]
MAP = {"model.embed_tokens": "disk", "lm_head": "disk", "model.layers.0": "disk", "model.layers.1": "cpu"}
MAP |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}


def from_files(model, folder):
    model.save_pretrained(folder / "saved", max_shard_size="40KB")
    return folder / "saved"


def into_skeleton(model, folder):
    bt.save(model.state_dict(), folder / "saved", max_shard_size=200_000)
    with accelerate.init_empty_weights():
        skeleton = type(model)(model.config).eval()
    skeleton.tie_weights()
    return accelerate.load_checkpoint_and_dispatch(skeleton, str(folder / "saved"), MAP, offload_folder=folder / "disk")


# Each takes a quantized model, the folder of its dense original, and returns an offloaded model.
WAYS = {
    "cpu_offload": lambda model, folder: accelerate.cpu_offload(model, "cpu"),
    "disk_offload": lambda model, folder: accelerate.disk_offload(model, folder / "disk", "cpu"),
    "dispatch_model": lambda model, folder: accelerate.dispatch_model(model, MAP, offload_dir=folder / "disk"),
    "load_checkpoint_and_dispatch": into_skeleton,
    "device_map": lambda model, folder: type(model).from_pretrained(
        from_files(model, folder), device_map=MAP, offload_folder=folder / "disk"
    ),
    "device_map on load": lambda model, folder: type(model).from_pretrained(
        folder, device_map=MAP, offload_folder=folder / "disk", quantization_config=bt.BlockTensorConfig("q4_0")
    ),
}


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
@pytest.mark.slow
def test_an_offloaded_model_runs_and_saves(name, way, tmp_path):
    zoo.build(name).save_pretrained(tmp_path)
    model, twin = with_twin(lambda: zoo.build(name))
    state, names = model.state_dict(), quantized_names(model)
    model = WAYS[way](model, tmp_path)
    assert model.model.layers[0].self_attn.q_proj.weight.is_meta
    for _ in range(2):
        assert_same_logits(model, twin)
    assert quantized_names(model) == names
    if way != "load_checkpoint_and_dispatch":  # which keeps the flag of the skeleton's parameters
        assert not any(model.get_parameter(each).requires_grad for each in names)
    on_disk = sum(file.stat().st_size for file in tmp_path.glob("disk/*"))
    assert on_disk < 0.25 * twin.get_memory_footprint()
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(bt.load_model(tmp_path / "again").state_dict(), state)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("way", ["cpu_offload", "device_map"])
@pytest.mark.slow
def test_a_head_that_differs_from_the_embedding_although_the_config_ties_them(way, tmp_path):
    model = zoo.build("qwen2")
    model.lm_head.weight = torch.nn.Parameter(torch.randn(256, 128))
    bt.quantize_model(model, "q4_0")
    state, expected = model.state_dict(), zoo.logits(model)
    model = WAYS[way](model, tmp_path)
    assert torch.equal(zoo.logits(model), expected)
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(bt.load(tmp_path / "again"), state)


@pytest.mark.slow
def test_automatic_maps_count_packed_bytes(tmp_path):
    zoo.build("mixtral").save_pretrained(tmp_path)
    model, twin = with_twin(lambda: zoo.build("mixtral"))
    assert accelerate.utils.modeling.compute_module_sizes(model)[""] == model.get_memory_footprint()
    limit = {"cpu": twin.get_memory_footprint() // 3}
    assert set(accelerate.infer_auto_device_map(model, limit).values()) == {"cpu"}
    on_load = {"quantization_config": bt.BlockTensorConfig("q4_0")}
    for folder, extra in [(tmp_path, on_load), (from_files(model, tmp_path), {})]:
        options = {"device_map": "auto", "max_memory": dict(limit)} | extra
        assert_same_tensors(tf.AutoModelForCausalLM.from_pretrained(folder, **options).state_dict(), model.state_dict())


def test_offloading_a_plain_module_to_disk(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32, dtype=torch.bfloat16))
    bt.quantize_model(model, "nvfp4")
    expected = model(x := torch.randn(3, 32, dtype=torch.bfloat16))
    assert torch.equal(accelerate.disk_offload(model, tmp_path, "cpu")(x), expected)


def test_an_offloaded_model_is_refused():
    model = accelerate.cpu_offload(torch.nn.Sequential(torch.nn.Linear(32, 32)), "cpu")
    with pytest.raises(ValueError, match="quantize_model: accelerate has offloaded"):
        bt.quantize_model(model, "q4_0")
