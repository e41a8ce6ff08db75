"""The notebooks run as they are committed, in an empty folder. They share one kernel, to import and compile once."""

import os

import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
EXPECTED = {
    "1_sweep_to_decision": (3, ["chinchilla: L = E", "are within 0.5% of that", "forecast:"]),
    "2_table_from_elsewhere": (3, ["status is crashed", "25 runs, 1 left out", "and expect a loss of"]),
    "3_your_own_loop": (3, ["Equal after a round trip: True", "less than 1", "power:"]),
    "4_comparing_optimizers": (2, ["Compute multipliers by optimizer.kind, against adamw", "bracketed"]),
    "5_your_own_model": (1, ["FLOPs to train on a token", "Compute multipliers by model.kind, against transformer"]),
    "6_scores_and_mixtures": (2, ["true_score", "The best mixture for loss.web and loss.code", "natural"]),
}


def run_in_turn(notebooks, folder):
    """Execute the notebooks in place, none seeing another's names."""
    cells = [cell for each in notebooks for cell in [nbformat.v4.new_code_cell("%reset -f"), *each.cells]]
    whole = nbformat.v4.new_notebook()
    whole.cells = cells
    client = NotebookClient(whole, kernel_name="python3", timeout=600, resources={"metadata": {"path": str(folder)}})
    client.execute(env=os.environ | {"CS_SCALING_DATA": str(folder / "absent")})


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_committed_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
def test_each_runs_and_shows_its_figures_and_answers(tmp_path):
    notebooks = {path.stem: nbformat.read(path, as_version=4) for path in NOTEBOOKS}
    assert notebooks.keys() == EXPECTED.keys()
    run_in_turn(notebooks.values(), tmp_path)
    for name, (figures, phrases) in EXPECTED.items():
        outputs = [output for cell in notebooks[name].cells for output in cell.get("outputs", ())]
        text = "".join(output.get("text") or output["data"]["text/plain"] for output in outputs)
        assert sum("image/png" in output.get("data", ()) for output in outputs) == figures, name
        assert [phrase for phrase in phrases if phrase not in text] == [], name
    assert (tmp_path / "runs" / "big.yaml").is_file()
