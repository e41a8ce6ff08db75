from tests.conftest import ROOT


def test_the_examples_are_written_out_and_a_changed_one_is_left_alone(cli, tmp_path):
    (tmp_path / "quickstart.yaml").write_text("mine")
    status, _, error = cli("examples", tmp_path)
    assert status == 0
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in (ROOT / "sweeps").glob("*.*")}
    assert (tmp_path / "quickstart.yaml").read_text() == "mine"
    assert "quickstart.yaml differs" in error
