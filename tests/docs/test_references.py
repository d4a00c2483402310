"""The manual names all that is public, and its links lead somewhere."""

import re
import subprocess

import pytest
from pages import PAGES, ROOT

import nibblas
from nibblas import distributed, layouts, nn, ops


@pytest.mark.parametrize(
    ("page", "module"),
    [("python", nibblas), ("layouts", layouts), *(("pytorch", m) for m in (nn, ops, distributed))],
)
def test_every_public_name_is_described(page, module):
    for name in module.__all__:
        assert re.search(rf"`{name}\b", PAGES[page].read_text()), name
        assert getattr(module, name).__doc__, name


def test_every_layout_is_described():
    for name in layouts.LAYOUTS:
        assert f"`{name}`" in PAGES["layouts"].read_text()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_the_readme_lists_every_page():
    for page in PAGES.keys() - {"README"}:
        assert f"({PAGES[page].relative_to(ROOT)})" in PAGES["README"].read_text()


def test_the_pages_that_the_code_names_exist():
    folders = ["Makefile", "bench", "cli", "include", "python", "src", "tests"]
    search = ["grep", "-rIhoE", r"docs/[a-z/-]+\.md", *folders]
    for path in set(subprocess.check_output(search, cwd=ROOT, text=True).split()):
        assert (ROOT / path).exists(), path
