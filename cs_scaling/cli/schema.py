"""`cs-scaling schema`."""

from cs_scaling.cli.output import JsonFlag, print_json


def schema(as_json: JsonFlag = False) -> None:
    """Print the JSON Schema of the grid file, with which an editor completes and checks it."""
    from cs_scaling.study.schema import grid_schema

    print_json(grid_schema())
