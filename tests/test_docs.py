import re
import runpy

import pytest

import blocktensor as bt
from blocktensor import distributed, spmd
from blocktensor._formats import registry

from .helpers import FORMATS, ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    """Those fenced as `python`. Ones that need a download or several processes are fenced as `py`."""
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


@pytest.mark.parametrize("page", filter(snippets, PAGES), ids=lambda page: page.name)
def test_snippets_run(page, monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", bt.formats())
    monkeypatch.setattr(spmd._infer, "_RULES", dict(spmd._infer._RULES))
    exec("\n".join(snippets(page)), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_the_op_table_is_current():
    script = runpy.run_path(str(ROOT / "docs/op_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/op_table.py"


def test_every_format_and_public_name_is_documented():
    assert [name for name in FORMATS if f"`{name}`" not in (ROOT / "docs/formats.md").read_text()] == []
    text = "".join(page.read_text() for page in PAGES)
    assert [
        name for name in (*bt.__all__, "BlockTensorConfig", *distributed.__all__, *spmd.__all__) if name not in text
    ] == []
