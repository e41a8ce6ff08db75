"""tests/frozen/store_2/bucket.zip has the objects that the second release left after sweeping kept.yaml in a bucket."""

import shutil

import pandas as pd
import pytest

from cs_scaling import run_sweep, show_run
from cs_scaling.io.files import location
from cs_scaling.tasks.language.runner import LanguageRunner
from tests.frozen.test_store_2 import STORED, unpack
from tests.study.lawful import without_report
from tests.tiny import CORPUS

pytestmark = pytest.mark.bucket


def test_a_released_store_s_run_is_found_and_its_checkpoint_is_continued(bucket, tmp_path, monkeypatch):
    shutil.copytree(CORPUS, tmp_path / "corpus")
    grids = shutil.copytree(STORED, tmp_path / "store_2")
    unpack("bucket.zip", objects := tmp_path / "objects", tmp_path)
    unpack("runs.zip", on_a_disk := tmp_path / "runs", tmp_path)
    for file in (path for path in objects.rglob("*") if path.is_file()):
        (location(bucket) / file.relative_to(objects)).upload(file)

    with without_report():
        with monkeypatch.context() as patch:
            patch.setattr(LanguageRunner, "run", lambda *_: pytest.fail("It was trained or scored again."))
            kept = run_sweep(grids / "kept.yaml", bucket, progress=False)
        continued = run_sweep(grids / "continued.yaml", bucket, progress=False)
    for name, found in {"kept": kept.iloc[0], "continued": continued.iloc[0]}.items():
        stored = pd.read_csv(on_a_disk / name / "results.csv").iloc[0]
        assert (found["run_id"], found["loss"]) == (stored["run_id"], pytest.approx(stored["loss"], rel=1e-4))
    assert show_run(kept["run_id"].item(), bucket)["has_weights"]
