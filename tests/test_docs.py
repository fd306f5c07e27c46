"""The manual's Python examples run, and its links lead somewhere."""

import sys
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.cli import REPOSITORY, shell
from tests.support.pages import anchors, code_blocks, links

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])


def page_name(page):
    return str(page.relative_to(REPOSITORY))


def python_script(page):
    """A page's Python blocks as one program, each on the lines that it has in the page."""
    script = ""
    for block in code_blocks(page):
        if block.language == "python":
            script += "\n" * (block.line - 1 - script.count("\n")) + block.text
    return script


@pytest.mark.integration
@pytest.mark.parametrize("page", list(filter(python_script, PAGES)), ids=page_name)
def test_the_python_examples_run_in_order(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(python_script(page), "utf-8")
    shell(sys.executable, script, cwd=tmp_path)


def test_the_guide_adds_a_matrix_instruction_in_under_40_lines():
    blocks = code_blocks(REPOSITORY / "docs/matrix-units.md")
    (backend,) = [block for block in blocks if "MatrixUnit(" in block.text]
    assert backend.text.count("\n") < 40


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_relative_links_resolve(page):
    for link in map(urlsplit, links(page)):
        if link.scheme or link.netloc:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        assert target.exists(), f"{link.geturl()} leads nowhere"
        if link.fragment and target.suffix == ".md":
            assert link.fragment in anchors(target), f"{link.geturl()} names no heading"
