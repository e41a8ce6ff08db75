"""The commands. Each verb is a function of its name in a module of its name, and imports what it needs when run."""

import gc
import importlib
import io
import sys
from itertools import chain
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cs_scaling import __version__
from cs_scaling.errors import InputError

VERBS = {
    "From a budget to the big run": ("plan", "sweep", "status", "export"),
    "Ask any table of runs": ("forecast", "fit", "compare", "mix", "audit", "report"),
    "Add to a study": ("suggest", "evaluate", "runs"),
    "Set up": ("prepare", "doctor", "examples", "schema"),
}


class _VerbsUnderHeadings(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, verbs in VERBS.items():
            with formatter.section(heading):
                formatter.write_dl([(f"{verb:8}", self.commands[verb].get_short_help_str(200)) for verb in verbs])


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cs-scaling {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """The options that come before a verb."""


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="Train a ladder of small runs, fit a scaling law, and forecast the big run.",
        cls=_VerbsUnderHeadings,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for verb in chain(*VERBS.values()):
        command = getattr(importlib.import_module(f"{__name__}.{verb}"), verb)
        app.add_typer(command, name=verb) if isinstance(command, typer.Typer) else app.command(verb)(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit: 0 when done, 1 when a run or a write failed, 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal has no × or ±
    gc.set_threshold(50_000)  # importing and planning make many objects, and little garbage
    try:
        make_app()(arguments, prog_name="cs-scaling")
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
