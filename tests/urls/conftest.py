import pytest
from django.template import Template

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


@pytest.fixture(autouse=True)
def _templates_are_not_recorded(monkeypatch):
    """Django's test client copies the context of every template. These tests render thousands and read none."""
    monkeypatch.setattr(Template, "_render", lambda template, context: template.nodelist.render(context))
