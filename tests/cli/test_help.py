import re

import typer

from cs_scaling.cli import make_app


def test_help_lists_every_verb_once_and_the_main_path_first(cli):
    status, out, _ = cli("--help")
    listed = re.findall(r"(?m)^  ([a-z]+) {2,}[A-Z]", out)
    assert (status, sorted(listed)) == (0, sorted(typer.main.get_command(make_app()).commands))
    assert re.search(r"From a budget to the big run:\n  plan ", out)
    assert listed[:2] == ["plan", "sweep"]
