from pathlib import Path

import pytest
import torch

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    """Real data that lies beside the checkout and is no part of the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the outside test data is absent")
    return SHARED_DATA
