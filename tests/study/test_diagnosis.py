import json
import subprocess
import sys

import pytest

from cs_scaling import ExecutionConfig, doctor
from cs_scaling.config.devices import Hardware
from cs_scaling.models import attention
from cs_scaling.store.checks import Check
from cs_scaling.study import diagnosis
from cs_scaling.study.device_checks import DeviceChecks
from cs_scaling.study.findings import Finding
from tests import tiny

DEVICE_CHECKS = ["devices", "attention", "sharded step", "checkpoint", "speed"]


@pytest.fixture
def quick_loader(monkeypatch):
    real = diagnosis.loader_speed
    monkeypatch.setattr(diagnosis, "loader_speed", lambda corpus, *_, **__: real(corpus, 16, 8, seconds=0))


@pytest.mark.slow
def test_a_sound_machine_passes_every_check_and_is_left_as_it_was(cli, tmp_path):
    status, out, _ = cli("doctor", "--out", tmp_path / "runs", "--json")
    found = json.loads(out)
    assert [check for check in found["checks"] if not check["ok"]] == []
    names = [check["name"] for check in found["checks"]]
    assert (status, names[:5], names[-1], "store claims" in names) == (0, DEVICE_CHECKS, "loader", True)
    assert (found["tokens_per_second"] > 0, found["mfu"], list(tmp_path.iterdir())) == (True, None, [])


@pytest.mark.usefixtures("quick_loader")
def test_a_missing_device_store_or_corpus_each_fail_with_their_cause(cli, tmp_path):
    grid = {"base": {"data": {"kind": "tokens", "path": "absent/*.bin", "vocab_size": 99}, "steps": 10}}
    (tmp_path / "grid.yaml").write_text(json.dumps(grid | {"execution": {"device": "H100"}}))
    status, out, _ = cli("doctor", tmp_path / "grid.yaml", "--out", tmp_path / "grid.yaml" / "runs")
    devices, store, loader = out.splitlines()
    assert (status, {line.split()[0] for line in out.splitlines()}) == (1, {"FAILED"})
    assert ('"cs-scaling[cuda]"' in devices, "Not a directory" in store, "absent" in loader) == (True, True, True)


@pytest.mark.usefixtures("quick_loader")
@pytest.mark.parametrize(("taken", "ok"), [(1.0, True), (1e15, False)])
def test_the_grid_s_loader_must_outrun_the_devices(tmp_path, monkeypatch, taken, ok):
    monkeypatch.setattr(diagnosis, "_check_devices", lambda *_: [Finding(Check("speed", True, ""), taken)])
    found = doctor({"base": tiny.base()}, tmp_path)
    assert (found.ok, "local disk" in found.checks[-1].detail) == (ok, not ok)
    assert "the grid's data" in found.checks[-1].detail


@pytest.mark.usefixtures("quick_loader")
@pytest.mark.parametrize(
    ("end", "cause"),
    [("raise OSError('NCCL broke')", "crashed: OSError: NCCL broke"), ("time.sleep(600)", "not end in")],
)
def test_a_crash_or_a_hang_fails_the_check_that_was_under_way(tmp_path, monkeypatch, end, cause):
    passed = json.dumps({"check": {"name": "devices", "ok": True, "detail": ""}})
    command, real = [sys.executable, "-S", "-c", f"import time; print({passed!r}, flush=True); {end}"], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: real(command, **options))

    def then_hurry(check):
        monkeypatch.setattr(diagnosis, "CHECK_SECONDS", 0.2 if "sleep" in end else 60)

    (failed,) = (check for check in doctor(out=tmp_path, on_check=then_hurry).checks if not check.ok)
    assert (failed.name, cause in failed.detail) == ("attention", True)


def test_a_kernel_that_is_wrong_fails_with_the_case_and_the_cure(tmp_path, monkeypatch):
    monkeypatch.setitem(attention.KERNELS, "cudnn", lambda q, *_: q)
    monkeypatch.setattr("cs_scaling.study.device_checks.disagreement", lambda kernel, *_: kernel("differs"))
    findings = DeviceChecks(Hardware("gpu", "H100", 1, 72e9), tmp_path).findings()
    devices, kernels = next(findings).check, next(findings).check
    assert (devices.ok, devices.detail.startswith("JAX has a CPU, and no GPU. Check the driver")) == (False, True)
    assert not kernels.ok
    assert kernels.detail.startswith("cudnn attention fails with heads of 64: differs. Runs will use the")


@pytest.mark.parametrize("executor", ["slurm", "local"])
def test_a_slurm_grid_is_sent_from_a_host_without_a_gpu_to_a_compute_node(tmp_path, monkeypatch, executor):
    monkeypatch.setattr("cs_scaling.sweep.hardware._accelerators", lambda: None)
    (found,) = diagnosis._check_devices(ExecutionConfig(device="H100", executor=executor), tmp_path)
    assert (found.check.ok, "on a compute node" in found.check.detail) == (False, executor == "slurm")
