"""Places that cannot hold a store. No request is made."""

import shutil
import sys
import warnings
from types import SimpleNamespace

import psutil
import pytest

from cs_scaling import InputError, run_sweep
from cs_scaling.io.files import location
from cs_scaling.store import Store, check_store
from cs_scaling.store.backend import FolderBackend
from tests.study.lawful import without_report
from tests.sweep.counting import Bench, total, totals


def mount(monkeypatch, folder, fstype, device="bucket"):
    mounts = [("/", "ext4", "/dev/sda"), (str(folder), fstype, device), (f"{folder}2", "nfs", "server:/")]
    found = [SimpleNamespace(mountpoint=where, fstype=kind, device=what) for where, kind, what in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: found)


@pytest.mark.parametrize(
    ("fstype", "device", "url"), [("fuse.gcsfuse", "bucket", "gs://"), ("fuse", "mountpoint-s3", "s3://")]
)
def test_a_mounted_bucket_is_warned_of_once_before_anything_trains_in_it(tmp_path, monkeypatch, fstype, device, url):
    (bench := Bench(tmp_path)).sweep()
    mount(monkeypatch, tmp_path, fstype, device)
    with without_report():
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert run_sweep(bench.grid(), bench.out, progress=False)["final"].item() == total(4)
            with pytest.raises(UserWarning, match=f"a rename is not atomic.* as {url}BUCKET/PATH"):
                run_sweep(bench.grid(steps=5), bench.out, progress=False)
        assert bench.steps().total() == 4
        with pytest.warns(UserWarning) as heard:
            assert run_sweep(bench.grid(steps=5), bench.out, progress=False)["final"].item() == total(5)
    assert len(heard) == 1
    assert [check.name for check in check_store(bench.out) if not check.ok] == ["file system"]


@pytest.mark.parametrize(("fstype", "count"), [("fuse.rclone", 1), ("fuse.glusterfs", 0), ("lustre", 0)])
def test_a_mount_that_may_be_a_bucket_is_a_warning(tmp_path, monkeypatch, fstype, count):
    mount(monkeypatch, tmp_path, fstype)
    launched = Bench(tmp_path).sweep()
    assert (totals(launched), len(launched.warnings)) == ([total(4)], count)


def test_the_check_finds_a_rename_that_replaces(tmp_path, monkeypatch):
    def copy(backend, key, folder):
        return bool(shutil.copytree(folder, backend.local(key), dirs_exist_ok=True))

    monkeypatch.setattr(FolderBackend, "put_if_absent", copy)
    failed = {check.name: check.detail for check in check_store(tmp_path) if not check.ok}
    assert list(failed) == ["claims", "publishing"]
    assert "8 of 8 racing writers won" in failed["claims"]


def test_a_bucket_names_the_extra_that_it_needs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for module in ("obstore", "obstore.exceptions", "obstore.store"):
        monkeypatch.setitem(sys.modules, module, None)
    for url in ("s3://bucket/x", "gs://bucket/x"):
        with pytest.raises(InputError, match=r"cs-scaling\[buckets\]"):
            Store(url)
        assert "cs-scaling[buckets]" in check_store(url)[0].detail
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("typed", ["gs://b/x/y", "gs://b/x/y/", "gs:/b/x/y", "gs://b//x/./z/../y"])
def test_a_url_has_one_spelling(typed):
    assert str(location(typed)) == "gs://b/x/y"


@pytest.mark.parametrize("typed", ["s3://", "s3://key:secret@b/x", "gs://a b"])
def test_a_url_without_a_bucket_is_refused(typed):
    with pytest.raises(InputError, match="names no bucket"):
        location(typed)
