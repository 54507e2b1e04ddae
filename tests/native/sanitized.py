"""Runs some of the Python tests on the sanitized extension. `make -C tests/native sanitized` builds it and calls this.

Usage: sanitized.py FOLDER_OF_THE_EXTENSION
"""

import os
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
EXTENSION = "blocktensor._native"

# check.cpp gives the kernels random shapes. These tests add what it cannot reach: the bindings and their checks of bad
# arguments, the moves, torch's threads, and values that send a kernel to its fallback.
WHOLE_FILES = ["test_kernel_choice.py", "test_program.py"]
FUNCTIONS = [
    "test_the_extension_checks_parts",
    "test_the_extension_checks_dense_buffers",
    "test_memory_may_move_between_calls",
    "test_work_shared_between_threads",
    "test_row_gather",
    "test_indices_beyond_2_to_the_32",
    "test_the_extension_checks_attention",
    "test_any_grid_and_strides",
    "test_joins_that_shift_codes_and_repeat_scales",
    "test_accuracy_of_long_sums_and_large_batches",
    "test_quantize_gives_what_the_long_path_does",
    "test_it_lowers_the_error_and_importance_steers_it",
    "test_round_trips",
    "test_a_file_of_the_gguf_package",
    "test_pieces_cut_through_super_blocks_join_to_the_same_bytes",
    "test_the_error_is_no_larger_than_ggmls",
]


class SanitizedFinder:
    """Imports the extension from a given folder, instead of the installed one."""

    def __init__(self, folder):
        self.folder = folder

    def find_spec(self, name, path=None, target=None):
        return PathFinder.find_spec(name, [self.folder]) if name == EXTENSION else None


def selected_tests():
    """Finds the tests by name, because collecting the whole suite under the sanitizer is slow."""
    sources = {path: path.read_text() for path in sorted(TESTS.rglob("test_*.py"))}
    found = {name: [str(path) for path in sources if path.name == name] for name in WHOLE_FILES}
    for name in FUNCTIONS:
        found[name] = [f"{path}::{name}" for path, text in sources.items() if re.search(rf"(?m)^def {name}\(", text)]
    if missing := [name for name, tests in found.items() if not tests]:
        sys.exit(f"{__file__} names tests that do not exist: {', '.join(missing)}")
    return [test for tests in found.values() for test in tests]


def main(folder):
    folder = Path(folder).resolve()
    sys.meta_path.insert(0, SanitizedFinder(str(folder)))
    from blocktensor import _native

    if Path(_native.__file__).parent != folder:
        sys.exit(f"the extension came from {_native.__file__}, not from {folder}")
    os.chdir(TESTS.parent)
    # A sanitizer ends the process, so its report must not go to a captured file descriptor.
    return pytest.main(["-q", "--capture=sys", "-p", "no:cacheprovider", *selected_tests()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
