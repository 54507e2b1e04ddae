import os
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import blocktensor as bt
from blocktensor._kernels import reference, select

from . import tiers
from .helpers import FORMATS
from .settings import low_thresholds

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# The few tiny kernels that the tests give inductor do not repay its probes, precompiled headers and worker processes.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--small-pieces", action="store_true", help="lower every size threshold in every test")


def pytest_sessionstart(session):
    if (error := select._extension_error()) is not None:
        pytest.exit(f"the C++ kernels are not built ({error}); install GCC or Clang and reinstall", returncode=1)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_generate_tests(metafunc):
    from blocktensor._kernels import cpu

    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", ["reference", *cpu.instruction_sets()], indirect=True)
    if "instruction_set" in metafunc.fixturenames:
        metafunc.parametrize("instruction_set", cpu.instruction_sets(), indirect=True)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by the marks
def pytest_collection_modifyitems(items):
    tiers.mark_slow_cases(items, bt.backend_info().instruction_set)


@pytest.fixture(autouse=True)
def _seed():
    torch.default_generator.manual_seed(0)  # torch.manual_seed also formats the stack, for CUDA's sake


@pytest.fixture(autouse=True)
def _environment():
    """Libraries leave variables set, which later tests' subprocesses would inherit. peft's BOFT leaves CXX=gcc."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _thresholds(request):
    if request.config.getoption("--small-pieces"):
        request.getfixturevalue("small_pieces")


@pytest.fixture
def small_pieces():
    with low_thresholds():
        yield


@pytest.fixture(params=["whole", "in pieces"])
def either_way(request):
    """Runs the test on both sides of every size threshold."""
    if request.param == "in pieces":
        request.getfixturevalue("small_pieces")


@pytest.fixture
def backend(request):
    """Runs the test on the reference and on each instruction set."""
    with select.use(reference if request.param == "reference" else select._cpu(request.param)):
        yield request.param


@pytest.fixture
def instruction_set(request):
    with select.use(select._cpu(request.param)):
        assert bt.backend_info() == ("cpu", request.param)
        yield request.param


@pytest.fixture(params=FORMATS)
def fmt(request):
    return request.param


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def hub_model():
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"needs {name} from the Hugging Face hub, which cannot be reached ({type(error).__name__})")
    return name


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from .ranks import Ranks

    pool = Ranks(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()
