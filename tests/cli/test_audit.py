import json

from tests.laws.ladders import ladder


def test_a_finding_comes_with_its_rows_and_what_to_do_and_is_not_a_failure(cli, tmp_path):
    ladder().assign(unique_tokens=4e9).to_csv(tmp_path / "runs.csv")
    status, out, _ = cli("audit", tmp_path / "runs.csv")
    assert status == 0
    assert "See rows 5, 10, 15, 20, 25.\n  To do: Up to about 4 epochs" in out
    assert "Not checked: learning_rate, since the table has no lr." in out
    (finding,) = json.loads(cli("audit", tmp_path / "runs.csv", "--json")[1])["findings"]
    assert (finding["check"], finding["rows"]) == ("repeated_data", [5, 10, 15, 20, 25])
