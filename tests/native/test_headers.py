"""The C++ headers: each compiles by itself, and keeps its code apart from that of other instruction sets."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc"


@pytest.mark.skipif(not (shutil.which("make") and find_spec("nanobind")), reason="needs make and nanobind")
@pytest.mark.slow
def test_each_header_compiles_by_itself():
    command = ["make", "-s", "-k", "-C", HERE, "headers", f"PYTHON={sys.executable}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def test_the_loops_are_private_to_each_instruction_set():
    """See Note [One namespace per instruction set] in csrc/isa/active.h."""
    shape = re.compile(
        r"((//.*|#.*)?\n)*"
        r"namespace bt::BT_ISA \{\nnamespace \{\n"
        r"((?!\}  // namespace).*\n)*"
        r"\}  // namespace\n\}  // namespace bt::BT_ISA\n"
    )
    headers = sorted(SOURCES.glob("loops/*.h"))
    assert headers
    assert [header.name for header in headers if not shape.fullmatch(header.read_text())] == []
