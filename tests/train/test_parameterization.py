import pytest

from experiments.coordinate_check import sizes


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(256, 2), (64, 16)], ids=["wider", "deeper"])
def test_the_coordinate_check_is_flat_under_completep_and_not_under_standard(cache, shape):
    base = sizes("completep", 64, 2, cache)
    completep, standard = sizes("completep", *shape, cache), sizes("standard", *shape, cache)
    for name, size in base.items():
        assert 1 / 2 < completep[name] / size < 2, name
    assert standard["stream change"] > 4 * base["stream change"]
