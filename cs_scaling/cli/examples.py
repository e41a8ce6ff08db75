"""`cs-scaling examples`."""

from pathlib import Path
from typing import Annotated

import typer

from cs_scaling.cli.output import print_warnings
from cs_scaling.io.files import typed_path, write_atomically

_PACKAGE = Path(__file__).parent.parent


def examples(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write them.")] = Path("sweeps"),
) -> None:
    """Write the example grid files and their plug-in into a folder. Files that you have changed are left alone."""
    shipped = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent / "sweeps"
    for example in sorted([*shipped.glob("*.yaml"), *shipped.glob("*.py")]):
        target = typed_path(folder) / example.name
        if target.exists() and target.read_bytes() != example.read_bytes():
            print_warnings([f"{target} differs from the example, and is left as it is."])
        else:
            write_atomically(target, example.read_bytes())
            print(target)
