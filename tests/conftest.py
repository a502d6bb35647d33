import os
from pathlib import Path

import pytest
import torch
from support.operators import OPERATORS

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SLOWEST = [
    "test_compiled",
    "test_processes",
    "test_resume",
    "test_parity",
    "test_launchers",
    "test_training",
    "test_benchmarks",
]


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # threads that spin would take the other worker's core
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """Files are handed to the workers in turn, so the long ones go first, or one worker would finish alone."""
    items.sort(key=lambda item: SLOWEST.index(item.path.stem) if item.path.stem in SLOWEST else len(SLOWEST))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    """Real data that lies beside the checkout and is no part of the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the outside test data is absent")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Indexes of the tests' data stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(OPERATORS))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
