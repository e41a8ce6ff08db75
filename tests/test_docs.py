"""The docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMED_FILE = re.compile(r"# ([\w/]+\.(?:py|yaml))\n")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def write_named_files(page, folder):
    """A block whose first line is a comment with a file's name is that file."""
    for block in blocks(page, "(?:python|py|yaml)"):
        if named := NAMED_FILE.match(block):
            (folder / named[1]).write_text(block, encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_a_page_s_python_runs(page, tmp_path):
    write_named_files(page, tmp_path)
    code = "\n".join(block for block in blocks(page, "python") if not NAMED_FILE.match(block))
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    ended = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize(
    ("page", "grid"),
    [
        pytest.param(page, block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, "yaml"))
        if re.search(r"(?m)^base:", block)
    ],
)
def test_a_page_s_grid_file_can_be_planned(cli, page, grid, tmp_path):
    write_named_files(page, tmp_path)
    (tmp_path / "grid.yaml").write_text(grid, encoding="utf-8")
    status, _, error = cli("sweep", tmp_path / "grid.yaml", "--dry-run", "--out", tmp_path / "runs")
    assert status == 0, error


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_s_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
