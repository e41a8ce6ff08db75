import os
import time
from concurrent.futures import ThreadPoolExecutor

from cs_scaling.sweep import leases
from cs_scaling.sweep.leases import Holder


def age(attempt, seconds):
    os.utime(attempt.folder / "holder.json", (time.time() - seconds,) * 2)


def test_of_many_claims_at_once_one_succeeds(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        for unit in map(str, range(10)):
            claims = pool.map(leases.claim, [tmp_path / unit] * 8, [Holder("call", 60)] * 8)
            assert sum(claim is not None for claim in claims) == 1


def test_a_holder_on_another_machine_keeps_its_claim_for_one_lease_after_each_beat(tmp_path):
    far = leases.claim(tmp_path, Holder("far", 60, machine="elsewhere", pid=2**22 + 1))
    age(far, 70)
    far.beat()
    assert leases.claim(tmp_path, Holder("near", 1e-9)) is None
    age(far, 70)
    assert leases.claim(tmp_path, Holder("near", 60))
    assert far.superseded


def test_a_clock_that_runs_ahead_takes_no_live_claim(tmp_path, monkeypatch):
    leases.claim(tmp_path, Holder("far", 60, machine="elsewhere"))
    ahead = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: ahead)
    assert leases.claim(tmp_path, Holder("near", 60)) is None


def test_a_process_id_that_was_used_again_holds_nothing(tmp_path):
    leases.claim(tmp_path, Holder("old", 3600, born=Holder("new", 60).born - 100))
    assert leases.claim(tmp_path, Holder("new", 60))


def test_a_claim_as_format_1_stores_it_holds_even_with_keys_that_a_later_version_added(tmp_path):
    (folder := tmp_path / "attempts" / "0").mkdir(parents=True)
    (folder / "holder.json").write_text(
        '{"call": "c", "lease_seconds": 60, "job": null, "machine": "far", "pid": 1, "born": 2.5, "later": 1}'
    )
    (folder / "progress.json").write_text(
        '{"step": 7, "flops": 1.0, "seconds": 1.0, "metrics": {}, "warnings": [], "later": 1}'
    )
    assert leases.claim(tmp_path, Holder("near", 60)) is None
    assert leases.attempts(tmp_path)[0].diary().step == 7
