import pytest

from cs_scaling import load_runs
from cs_scaling.report.isoflop import isoflop_curves
from tests.laws.ladders import best_size, chinchilla, isoflop_runs, ladder


def test_runs_on_budgets_are_shown_as_they_are():
    runs = load_runs(isoflop_runs())
    curves = isoflop_curves(runs)
    assert not curves.interpolated
    assert curves.points["loss"].tolist() == runs["loss"].tolist()
    assert curves.minima["params"].to_numpy() == pytest.approx(best_size(curves.minima["flops"]), rel=0.15)


def test_a_ladder_is_sliced_between_its_runs_and_never_beyond():
    points = isoflop_curves(load_runs(ladder())).points
    assert points["flops"].nunique() >= 3
    assert points["tokens"].between(4.999e8, 8.001e9).all()
    assert points["loss"].to_numpy() == pytest.approx(
        chinchilla(points["params"], points["flops"] / 6 / points["params"]), rel=0.002
    )


@pytest.mark.parametrize(("sizes", "lengths"), [(2, 5), (5, 1)])
def test_there_are_no_curves_unless_three_sizes_share_a_budget(sizes, lengths):
    assert isoflop_curves(load_runs(ladder(sizes=sizes, lengths=lengths))) is None
