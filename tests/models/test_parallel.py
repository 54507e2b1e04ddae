"""Tensor-parallel models, and the command that runs them."""

import contextlib
import copy
import os
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import blocktensor as bt
from blocktensor._checkpoint.reader import open_model
from blocktensor._models.hf import loading
from blocktensor._models.weights import parameter_bytes

from ..commands.test_cli import COMMAND
from ..helpers import ROOT, assert_same_bits, run
from ..tiny_models import greedy, save_tiny_model, tiny_model

on_ranks = pytest.mark.xdist_group("ranks")


def quantized(model, name):
    bt.quantize_model(model, name)
    return model


def same_tokens(mesh, kind, name, options):
    model = quantized(tiny_model(kind, **options), name)
    expected, mlp = greedy(model, 6), model.model.layers[0].mlp
    before = parameter_bytes(getattr(mlp, "experts", mlp))
    bt.parallelize(model, mesh)
    assert greedy(model, 6) == expected
    assert parameter_bytes(getattr(mlp, "experts", mlp)) < 1.25 * before / mesh.size()
    # Two key-value heads do not divide by three, and the plan of gpt-oss leaves its attention out.
    assert isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor) == (
        mesh.size() == 2 and kind != "gpt_oss"
    )
    assert kind != "llama" or model.lm_head.weight is model.model.embed_tokens.weight


@on_ranks
@pytest.mark.parametrize("name", ["mxfp4", "fp8_block"])
@pytest.mark.parametrize(
    ("kind", "mesh"), [("llama", "2"), ("llama", "3"), ("gpt_oss", "3"), ("qwen3_moe", "2"), ("qwen3_moe", "3")]
)
@pytest.mark.covering(mesh=["3"])
def test_tiny_models(ranks, kind, mesh, name):
    ranks.run(same_tokens, mesh, kind, name, {})


@on_ranks
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
@pytest.mark.covering(kind=["gpt_oss"])
def test_experts_in_a_loop(ranks, kind):
    ranks.run(same_tokens, "3", kind, "nvfp4", {"experts_implementation": "eager"})


def real_tokens(mesh, hub_model, name):
    model = quantized(AutoModelForCausalLM.from_pretrained(hub_model, dtype=torch.float32), name)
    expected = greedy(model, 8)
    assert greedy(bt.parallelize(model, mesh), 8) == expected


@on_ranks
@pytest.mark.parametrize("name", ["mxfp4", "fp8_block"])
@pytest.mark.parametrize("mesh", ["2", "3"])
@pytest.mark.slow
def test_a_real_model(ranks, hub_model, mesh, name):
    ranks.run(real_tokens, mesh, hub_model, name)


def gradients(mesh, kind):
    model, ids = tiny_model(kind), torch.tensor([[5, 17, 99, 200]])
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10  # biases too
    sharded = bt.parallelize(copy.deepcopy(model), mesh)
    for each in (model, sharded):
        each(ids, labels=ids).loss.backward()
    for ours, theirs in zip(sharded.parameters(), model.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if isinstance(ours, DTensor) else ours.grad
        torch.testing.assert_close(gradient.reshape(theirs.shape), theirs.grad, rtol=1e-3, atol=1e-4)


@on_ranks
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "qwen3_moe"])
@pytest.mark.covering(kind=["llama"])
def test_gradients(ranks, kind):
    ranks.run(gradients, "2", kind)


def save_model(mesh, kind, folder):
    model = bt.parallelize(quantized(tiny_model(kind), "mxfp4"), mesh)
    dcp.save(model.state_dict(), checkpoint_id=folder, process_group=mesh.get_group())
    return greedy(model, 4)


def load_model(mesh, kind, folder):
    model = tiny_model(kind)
    for parameter in model.parameters():
        parameter.data.normal_()
    bt.parallelize(quantized(model, "mxfp4"), mesh)
    warnings.simplefilter("ignore", bt.GridWarning)
    dcp.load(model.state_dict(), checkpoint_id=folder, process_group=mesh.get_group())
    return greedy(model, 4)


@on_ranks
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "qwen3_moe"])
@pytest.mark.covering(kind=["qwen3_moe"])
def test_a_sharded_model_loads_on_another_world_size(ranks, kind, tmp_path):
    assert ranks.run(save_model, "2", kind, tmp_path) == ranks.run(load_model, "3", kind, tmp_path)


def from_rank_files(mesh, folder):
    checkpoint = open_model(folder)
    expected = bt.parallelize(bt.load_model(folder), mesh)
    others = [share if rank == mesh.get_local_rank() else None for rank, share in enumerate(checkpoint.ranks)]
    unread = {name: replace(entry, read=None) for name, entry in checkpoint.entries.items()}
    model = loading.rank_from(replace(checkpoint, entries=unread, ranks=others), mesh)
    for (name, ours), theirs in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert (type(ours), ours.shape) == (type(theirs), theirs.shape), name
        assert_same_bits(*(each.to_local() if isinstance(each, DTensor) else each for each in (ours, theirs)))
    assert greedy(model, 4) == greedy(expected, 4)


@on_ranks
@pytest.mark.parametrize(("kind", "mesh"), [("llama", "2"), ("qwen2", "2"), ("gpt_oss", "3"), ("qwen3_moe", "3")])
@pytest.mark.covering(kind=["llama", "gpt_oss"])
def test_a_rank_loads_from_its_own_file_alone(ranks, kind, mesh, tmp_path):
    run("quantize", save_tiny_model(tmp_path, kind), tmp_path / "whole", "--format", "nvfp4")
    run("shard", tmp_path / "whole", tmp_path / "ranks", "--ranks", mesh)
    ranks.run(from_rank_files, mesh, tmp_path / "ranks")


def refusals(mesh):
    with pytest.raises(ValueError, match="has no tensor-parallel plan"):
        bt.parallelize(tiny_model("gpt2"), mesh)
    with pytest.raises(ValueError, match="make them agree"):
        bt.parallelize(quantized(tiny_model("llama"), ["mxfp4", "q8_0"][mesh.get_local_rank()]), mesh)
    with pytest.raises(ValueError, match="already sharded"):
        bt.parallelize(bt.parallelize(tiny_model("llama"), mesh), mesh)


def keeps_the_tie_whole(mesh):
    model = quantized(tiny_model("gemma2"), "q4_k")
    expected = greedy(model, 3)
    bt.parallelize(model, mesh)
    assert greedy(model, 3) == expected
    assert isinstance(model.model.layers[0].mlp.down_proj.weight, DTensor)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not isinstance(model.lm_head.weight, DTensor)


@on_ranks
def test_a_head_stays_whole_if_its_embedding_cannot_be_sharded(ranks):
    ranks.run(keeps_the_tie_whole, "2")


@on_ranks
def test_refusals(ranks):
    ranks.run(refusals, "2")


def compiled_run(name):
    """Both ranks, and both formats, have DTensors with equal specs."""
    from blocktensor_cli.ranks import end_process, joined_mesh

    torch.manual_seed(0)
    model, x = quantized(nn.Sequential(nn.Linear(16, 80), nn.ReLU(), nn.Linear(80, 8)), name), torch.randn(3, 16)
    with joined_mesh() as mesh, torch.no_grad():
        expected = model(x)
        bt.parallelize(model, mesh, plan={"0": "colwise", "2": "rowwise"})
        torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), expected)
    end_process(0)


@pytest.mark.slow
def test_compiled_on_a_warm_cache(tmp_path):
    for number, name in enumerate(["mxfp8_e4m3", "mxfp8_e4m3", "mxfp8_e5m2"]):
        shared = {
            "TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/cache",
            "BLOCKTENSOR_STORE": f"{tmp_path}/{number}",
            "WORLD_SIZE": "2",
        }
        command = [sys.executable, "-c", f"from tests.models.test_parallel import compiled_run; compiled_run({name!r})"]
        processes = [subprocess.Popen(command, cwd=ROOT, env=os.environ | shared | {"RANK": rank}) for rank in "01"]
        try:
            assert [process.wait(200) for process in processes] == [0, 0]
        finally:
            for process in processes:
                process.kill()


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    return [COMMAND, "generate", save_tiny_model(tmp_path_factory.mktemp("model")), "--format", "mxfp4"]


@pytest.mark.slow
def test_the_command_gives_the_same_text_on_any_ranks(generate, tmp_path, monkeypatch):
    # gloo aborts a rank's shutdown now and then. This does so every time.
    (tmp_path / "sitecustomize.py").write_text("import atexit, os\nif 'RANK' in os.environ: atexit.register(os.abort)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    run("quantize", generate[2], tmp_path / "whole", "--format", "mxfp4")
    run("shard", tmp_path / "whole", tmp_path / "ranks", "--ranks", 2)
    torchrun = [str(Path(sys.executable).with_name("torchrun")), "--nproc-per-node=2", "--no-python"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    commands = [generate, [*generate, "--ranks", "3"], [*torchrun, COMMAND, "generate", tmp_path / "ranks"]]
    one, three, two = (
        subprocess.check_output([*c, "--max-new-tokens", "8"], text=True).rsplit("\n\n", 1) for c in commands
    )
    assert one[0] == three[0] == two[0]
    assert "of 3 ranks" in three[1]
    assert "of 2 ranks" in two[1]


@pytest.mark.slow
def test_an_error_in_a_rank_is_one_line(generate):
    result = subprocess.run([*generate, "--ranks", "2", "--format", "fp3"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert result.stderr.startswith("blocktensor generate: rank ")
    assert "unknown format 'fp3'" in result.stderr


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def local_addresses(pid):
    """Those of a process's TCP sockets, as /proc spells them."""
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [row.split() for table in Path(f"/proc/{pid}/net").glob("tcp*") for row in table.read_text().splitlines()]
    return {row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in sockets}


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
@pytest.mark.parametrize("victim", ["rank", "launcher"])
@pytest.mark.slow
def test_ranks_stay_on_loopback_and_a_death_ends_them_all(generate, victim):
    command = [*generate, "--ranks", "2", "--max-new-tokens", "2000"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "no-such-interface", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        assert launcher.stdout.read(1)  # the ranks are generating
        stats = {int(path.parent.name): path for path in Path("/proc").glob("[0-9]*/stat")}
        pids = sorted(
            pid
            for pid, path in stats.items()
            if is_running(pid) and path.read_text().rpartition(") ")[2].split()[1] == str(launcher.pid)
        )
        assert len(pids) == 2
        assert [local_addresses(pid) for pid in pids] == [{"0100007F"}] * 2  # 127.0.0.1
        os.kill(pids[1] if victim == "rank" else launcher.pid, signal.SIGKILL)
        error = launcher.communicate(timeout=30)[1]
    if victim == "rank":
        assert (launcher.returncode, error) == (1, "blocktensor generate: rank 1 was killed by SIGKILL\n")
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, pids))
