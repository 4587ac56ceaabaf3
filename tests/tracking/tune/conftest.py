import pytest


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """An empty directory in place of the checked-in files."""
    from attnkern.triton.config import overrides

    monkeypatch.setattr(overrides, "DIRECTORY", tmp_path)
    overrides.stored.cache_clear()
    yield tmp_path
    overrides.stored.cache_clear()
