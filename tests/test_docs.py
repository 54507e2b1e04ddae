"""The manual's snippets run, its links resolve, and its generated parts are current.

A snippet is a block fenced as `python`, or as `sh` with `blocktensor` commands. Those of a page run in order, in a
folder that holds a tiny model `my-model` and a text `sample.txt`. A section that names a hub model runs by itself.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest

import blocktensor as bt
from blocktensor import distributed, spmd
from blocktensor._formats import registry

from .helpers import FORMATS, ROOT, run
from .tiny_models import save_tiny_model

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
ON_RANKS = [ROOT / "docs/sharding.md", ROOT / "docs/collectives.md"]
HUB_OWNER = "HuggingFaceTB/"
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def snippets(text):
    return [(language, code) for language, code in FENCED.findall(text) if language in ("python", "sh")]


def scripts(needs_hub):
    """The lists of snippets that run together."""
    for page in PAGES:
        sections = [snippets(section) for section in page.read_text().split("\n## ")]
        with_hub = [section for section in sections if any(HUB_OWNER in code for _, code in section)]
        others = [snippet for section in sections if section not in with_hub for snippet in section]
        if page in ON_RANKS:  # its Python runs on several ranks, below
            others = [snippet for snippet in others if snippet[0] == "sh"]
        marks = [pytest.mark.slow] if page in ON_RANKS else []
        for script in filter(None, with_hub if needs_hub else [others]):
            yield pytest.param(script, id=page.name, marks=marks)


def run_script(script):
    names = {}
    for language, code in script:
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            command, *arguments = shlex.split(line, comments=True)
            if command == "blocktensor":
                run(*arguments)


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "wide")


@pytest.mark.parametrize("script", list(scripts(needs_hub=False)))
def test_snippets_run(script, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", bt.formats())
    monkeypatch.setattr(spmd._infer, "_RULES", dict(spmd._infer._RULES))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-model").symlink_to(tiny_folder)
    (tmp_path / "sample.txt").write_text((ROOT / "LICENSE").read_text()[:1200])
    run_script(script)


@pytest.mark.parametrize("script", list(scripts(needs_hub=True)))
@pytest.mark.slow
def test_snippets_run_on_the_hub_model(script, hub_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_script(script)


def run_on_a_rank(mesh, script):
    run_script(script)


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("page", ON_RANKS, ids=lambda page: page.name)
def test_the_sharding_snippets_run_on_four_ranks(ranks, page):
    ranks.run(run_on_a_rank, "4", [snippet for snippet in snippets(page.read_text()) if snippet[0] == "python"])


@pytest.mark.slow
def test_the_sharding_example_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([*torchrun, ROOT / "examples/sharding.py"], env=os.environ | loopback, text=True)
    assert "rank 1 holds (64, 500) with phase (0, 20)" in output
    assert "2 ranks agree with one process" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_hides_from_the_tests(page):
    assert not {"py", "python3", "pycon"} & {language for language, _ in FENCED.findall(page.read_text())}


def anchors(page):
    """Those that GitHub gives to the headings."""
    found = []
    for heading in re.findall(r"(?m)^#+ (.*)", FENCED.sub("", page.read_text())):
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.append(next(each for each in (slug, *(f"{slug}-{n}" for n in range(1, 99))) if each not in found))
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize(("page", "base"), [("CONTRIBUTING.md", "."), ("docs/architecture.md", "src/blocktensor")])
def test_the_files_that_a_page_names_exist(page, base):
    paths = re.findall(r"`(\w[\w/]*(?:/|\.py|\.h|\.toml|\.txt))`", (ROOT / page).read_text())
    assert paths
    assert [path for path in paths if not ((ROOT / base / path).exists() or (ROOT / path).exists())] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    "name", ["op_table.py", "api_reference.py", pytest.param("tool_table.py", marks=pytest.mark.slow)]
)
def test_generated_pages_are_current(name):
    script = runpy.run_path(str(ROOT / "docs" / name))
    assert script["PAGE"].read_text() == script["page"](), f"run python docs/{name}"


def test_the_api_reference_has_every_public_name():
    modules = {"bt": bt.__all__, "btd": distributed.__all__, "spmd": spmd.__all__}
    modules["BlockTensor"] = [name for name in vars(bt.BlockTensor) if not name.startswith(("_", "fsdp_"))]
    names = {"bt.BlockTensorConfig", *(f"{prefix}.{name}" for prefix in modules for name in modules[prefix])}
    assert names - set(re.findall(r"(?m)^#+ `(.*)`$", (ROOT / "docs/api.md").read_text())) == set()


def test_every_format_and_public_name_is_documented():
    assert [name for name in FORMATS if f"`{name}`" not in (ROOT / "docs/formats.md").read_text()] == []
    text = "".join(page.read_text() for page in PAGES if page.name != "api.md")
    assert [
        name for name in (*bt.__all__, "BlockTensorConfig", *distributed.__all__, *spmd.__all__) if name not in text
    ] == []
