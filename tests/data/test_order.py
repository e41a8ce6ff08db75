import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cs_scaling.data.order import ORDER_VERSION, interleave, key_of, permute, shares_of, shuffled_windows


@given(st.integers(1, 3000), st.integers(0, 10**9))
def test_every_epoch_shows_every_window_once(windows, epoch):
    shown = shuffled_windows(epoch * windows + np.arange(windows), windows, "a")
    assert sorted(shown) == list(range(windows))


@pytest.mark.parametrize("size", [10_000, 65_536, 100_003])
def test_neighbours_end_up_as_far_apart_as_chance_puts_them(size):
    order = shuffled_windows(np.arange(size), size, "a")
    for lag in (1, 2, 16, round(size**0.5)):
        assert abs(np.corrcoef(order[lag:], order[:-lag])[0, 1]) < 4 / size**0.5
        steps = (order[lag:] - order[:-lag]) % size
        assert len(set(steps)) / len(steps) == pytest.approx(1 - 1 / np.e, abs=0.02)  # an affine shuffle has one step


def test_each_epoch_and_each_seed_has_an_unrelated_order():
    places = np.arange(10_000)
    orders = [shuffled_windows(places + epoch * 10_000, 10_000, seed) for seed in "ab" for epoch in range(3)]
    assert np.abs(np.corrcoef(orders) - np.eye(6)).max() < 0.04


def test_all_orders_of_four_windows_are_about_equally_likely():
    orders = shuffled_windows(np.arange(4 * 24_000), 4, "a").reshape(-1, 4)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 1000) ** 2 / 1000).sum() < 49.7  # chi-squared, 23 degrees of freedom, p = 0.001


def test_an_order_over_ten_trillion_windows_needs_no_table():
    order = permute(10**13 - 1 - np.arange(10_000), 10**13, key_of("a"))
    assert len(set(order)) == 10_000
    assert order.min() >= 0 and order.max() < 10**13
    assert order.mean() == pytest.approx(5e12, rel=0.03)


def test_the_order_changes_only_with_its_version():
    """Stored runs depend on it. The values were recorded when version 1 was made."""
    assert (ORDER_VERSION, shuffled_windows(np.array([0, 1, 2, 1000, 2**40]), 1000, "a").tolist()) == (
        1,
        [937, 130, 192, 5, 421],
    )


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=5), st.sampled_from([0, 12_345, 2**31 - 50, 2**50]))
def test_any_stretch_of_a_mixture_has_its_proportions_and_skips_no_row(weights, start):
    dealt = list(interleave(start + np.arange(500), shares_of(weights)))
    assert sorted(np.concatenate([entries for entries, _ in dealt])) == list(range(500))
    for weight, (entries, own) in zip(weights, dealt, strict=True):
        assert len(entries) == pytest.approx(500 * weight / sum(weights), abs=len(weights))
        assert (np.diff(own) == 1).all()
        assert all(first == pytest.approx(start * weight / sum(weights), rel=1e-5, abs=9) for first in own[:1])
