import gc
import os
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Compiling is most of what a tiny run costs, so all tests and their workers share what has been compiled.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# The trainer's programs set their own level. This is for all else, such as the tests' reference computations.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each core already has its own pytest worker
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    from tests.bucket.server import keep_off_the_cloud

    config.add_cleanup(keep_off_the_cloud().close)


def pytest_collection_modifyitems(config, items):
    """Tests that need the S3 server run only where `-m` names them."""
    if "bucket" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("bucket")])
        items[:] = [item for item in items if not item.get_closest_marker("bucket")]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    from tests.bucket.server import Server

    with Server(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def bucket(server, tmp_path_factory, monkeypatch):
    """The URL of an empty place on the server, with a local cache of its own."""
    monkeypatch.delenv("CS_SCALING_CACHE_GB", raising=False)
    for name, value in (server.environment | {"CS_SCALING_CACHE": str(tmp_path_factory.mktemp("cache"))}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("cs_scaling.io.bucket_client._last_away", {})
    return f"s3://runs/{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.bucket)])
def root(request, tmp_path):
    """An empty place for a store, of each kind."""
    return request.getfixturevalue("bucket") if request.param == "bucket" else str(tmp_path / "runs")


def outside_data(name):
    folder = ROOT / os.environ.get("CS_SCALING_DATA", "../shared") / name
    if not folder.is_dir():
        pytest.skip(f"other people's data is not part of the project: set CS_SCALING_DATA to a folder with {name}/")
    return folder.resolve()


@pytest.fixture(scope="session")
def studies():
    return outside_data("studies")


@pytest.fixture(scope="session")
def books():
    return outside_data("books")


@pytest.fixture
def cli(capsys):
    """Run a command in this process; gives (exit status, stdout, stderr)."""
    from cs_scaling.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def own_models(monkeypatch):
    """Models that the test registers are forgotten after it, and so is the example plug-in, which registers one."""
    from cs_scaling.config.models import model_kinds

    monkeypatch.setattr(model_kinds, "classes", dict(model_kinds.classes))
    yield
    sys.modules.pop("min_gru", None)


@pytest.fixture
def stored():
    """A finished run's weights and its loss at every step."""
    import numpy as np

    from cs_scaling.train.checkpoints import load_weights

    def read(out, run_id):
        folder = out / "store" / run_id / "result" / "weights"
        return load_weights(folder), np.load(folder / "losses.npy")

    return read
