"""Where the experiments find other people's run tables."""

import os
import sys
from pathlib import Path


def studies_folder() -> Path:
    folder = Path(__file__).parent.parent / os.environ.get("CS_SCALING_DATA", "../shared") / "studies"
    if not folder.is_dir():
        sys.exit("Other people's data is not part of the project: set CS_SCALING_DATA to a folder with studies/.")
    return folder.resolve()
