import pytest

from koordui.changes import api_base, editors

pytest.register_assert_rewrite("tests.urls.world")

from tests.urls import world  # noqa: E402


@pytest.fixture(scope="module")
def ids(running_stack):
    with world.world(running_stack) as made:
        yield made


@pytest.fixture
def unhurried(monkeypatch):
    """No worker sees a change that is about to be rolled back, so there is nothing to wait for."""
    for module in (api_base, editors):
        monkeypatch.setattr(module, "wait_for", lambda *arguments: None)
