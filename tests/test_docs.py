"""The docs' examples run, and their links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import typer

from cs_scaling.cli import make_app
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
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
def test_a_page_s_grid_file_can_be_planned(cli, page, grid, tmp_path, own_models, monkeypatch, request):
    write_named_files(page, tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for plugin in tmp_path.glob("*.py"):  # another test may have a plug-in of that name
        request.addfinalizer(partial(sys.modules.pop, plugin.stem, None))
    (tmp_path / "grid.yaml").write_text(grid, encoding="utf-8")
    status, _, error = cli("sweep", tmp_path / "grid.yaml", "--dry-run", "--out", tmp_path / "runs")
    assert status == 0, error


def commands(page):
    """The arguments of each `cs-scaling` command, but for a synopsis with [optional] parts."""
    lines = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"cs-scaling (?!.*\[--)", line)]


@pytest.mark.parametrize("arguments", [each for page in PAGES for each in commands(page)], ids=" ".join)
def test_a_page_s_command_has_flags_that_exist(arguments):
    command, rest = typer.main.get_command(make_app()), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    assert command.make_context(command.name, rest).params


@pytest.mark.slow
def test_the_tutorial_runs_from_text_to_an_exported_model_and_the_readme_s_python_after_it(cli, tmp_path, monkeypatch):
    """With a fifth of the budget. Python's own source stands for the books, and the study for the quick start's."""
    monkeypatch.chdir(tmp_path)
    write_named_files(tutorial := ROOT / "docs" / "tutorial.md", tmp_path)
    Path("books").mkdir()
    for source in Path(shutil.__file__).parent.glob("*.py"):
        shutil.copy(source, f"books/{source.stem}.txt")
    for arguments in commands(tutorial):
        status, _, error = cli(*(argument.replace("5e12", "1e12") for argument in arguments))
        assert status == 0, error
    assert "forecast" in cli("report", "runs/study-next-big")[1].splitlines()[0]
    assert {"model.safetensors", "tokenizer.json"} <= {path.name for path in Path("model").iterdir()}

    Path("sweeps").mkdir()
    Path("sweeps/quickstart.yaml").write_text(Path("study.yaml").read_text().replace(f"{tmp_path}/", ""))
    shutil.move("tokens", "sweeps")
    subprocess.run([sys.executable, "-c", *blocks(ROOT / "README.md", "py")], check=True)
    assert cli("export", "runs/quickstart", "--out", "moved")[::2] == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_s_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
