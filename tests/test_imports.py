"""What importing the package does, and that objects pickled before its modules moved still load."""

import ast
import importlib.metadata
import subprocess
import sys

import pytest
import torch

import blocktensor as bt
from blocktensor import distributed as btd

from .helpers import ROOT


def test_objects_pickled_by_the_first_release():
    loaded = torch.load(ROOT / "tests/data/objects_v1.pt", weights_only=False)
    torch.testing.assert_close(loaded["model"](torch.linspace(-1, 1, 32)), loaded["result"])
    assert "nvfp4" in str(loaded["summary"])
    assert loaded["format"] == bt.formats()["mxfp4"]
    assert loaded["spec"] == bt.TensorSpec((4, 32), "bfp8", layout="tile")
    assert (type(loaded["mapper"]), type(loaded["composer"])) == (btd.ShardMapper, btd.Concat2dComposer)
    assert loaded["quantizer"].quantization_config.to_dict() == bt.BlockTensorConfig("q4_0", skip="lm_head").to_dict()


def test_the_version_is_that_of_the_distribution():
    assert bt.__version__ == importlib.metadata.version("blocktensor")


REGISTERED = (
    "from transformers.quantizers import auto\n"
    "assert auto.AUTO_QUANTIZATION_CONFIG_MAPPING['blocktensor'] is bt.BlockTensorConfig"
)
ORDERS = {
    "ours first": "import sys, blocktensor as bt\n"
    "assert not {'transformers', 'peft', 'torch.distributed.tensor', 'gguf', 'greenlet'} & set(sys.modules)\n"
    "bt.BlockTensorConfig",
    "theirs first": "import transformers.quantizers.auto, blocktensor as bt",
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.slow
def test_transformers_knows_the_quantizer_in_any_order(order):
    subprocess.run([sys.executable, "-c", f"{ORDERS[order]}\n{REGISTERED}"], check=True)


def test_no_module_changes_what_it_imports_when_it_is_imported():
    """Statements at the top of a module may call and assign to its own names only. `_install` does the rest."""
    found = []
    for path in sorted((ROOT / "src/blocktensor").rglob("*.py")):
        body = ast.parse(path.read_text(encoding="utf-8")).body
        imports = [node for node in body if isinstance(node, (ast.Import, ast.ImportFrom))]
        foreign = {(alias.asname or alias.name).split(".")[0] for node in imports for alias in node.names}
        for node in body:
            for target in [node.value] if isinstance(node, ast.Expr) else getattr(node, "targets", []):
                while isinstance(target, (ast.Call, ast.Attribute, ast.Subscript)):
                    target = target.func if isinstance(target, ast.Call) else target.value
                if isinstance(target, ast.Name) and target.id in foreign:
                    found.append(f"{path.relative_to(ROOT / 'src').as_posix()}: {target.id}")
    assert found == ["blocktensor/__init__.py: _install_all", "blocktensor/__main__.py: _program"]
