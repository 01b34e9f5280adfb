import pytest
from huggingface_hub import constants

from tests.store.hub import Hub


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of llamavision's own."""
    monkeypatch.setenv("LLAMAVISION_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch, cache):
    """Points the real client at a hub of our own, and at an empty cache."""
    with Hub() as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()
