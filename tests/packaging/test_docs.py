import re

import pytest

import jax_fattn
from tests.support.helpers import ROOT, run_python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page):
    if "nnx" in code_of(page):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    assert run_python("-c", code_of(page) + "\nprint('ran')", JAX_PLATFORMS="cpu").endswith("ran\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_the_site_lists_every_page():
    listed = re.findall(r"\S+\.md$", (ROOT / "mkdocs.yml").read_text(), re.M)
    assert {ROOT / "docs" / name for name in listed} == set(ROOT.glob("docs/**/*.md"))


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/reference/functions.md").read_text()
    shown = set(re.findall(r"^::: jax_fattn\.(\w+)$", page, re.M))
    assert shown == set(jax_fattn.__all__) - {"__version__"}
