"""What `sweep --dry-run` prints."""

from dataclasses import asdict

from cs_scaling.cli.output import print_json, print_warnings
from cs_scaling.study.pricing import Price


def show_price(price: Price, results: str, as_json: bool) -> None:
    print_warnings(price.warnings)
    if as_json:
        print_json({"trained": 0, "diverged": 0, "failed": 0, "flops_spent": 0, "results": results} | asdict(price))
        return
    print(f"{price.runs} runs, of which the store holds {price.cached}.")
    print(f"{price.flops_requested:.3g} FLOPs asked for, {price.flops_to_spend:.3g} to spend.")
