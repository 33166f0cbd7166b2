import pytest

from tests.compiler.cpu.harness import force_schedule


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADMEND_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def eager_schedule(monkeypatch):
    force_schedule(monkeypatch.setattr)
