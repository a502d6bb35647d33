import pytest
from support.images import write_folder


@pytest.fixture(autouse=True)
def private_index_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def folder(tmp_path):
    """Three classes of four PNG files each."""
    return write_folder(tmp_path / "images")
