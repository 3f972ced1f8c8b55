"""Fixtures. Tests that need Django share one running koordui and its database, which is emptied before each."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from koordui.cluster.models import Cluster
from tests import people
from tests.browsing import Visits
from tests.stack import CLUSTER, Stack


@pytest.fixture(scope="session")
def running_stack(django_db_blocker):
    with django_db_blocker.unblock(), contextlib.ExitStack() as exits:
        yield Stack(exits)


@pytest.fixture
def stack(running_stack):
    running_stack.reset()
    return running_stack


@pytest.fixture
def kube(stack):
    """Stands in for kubectl. After writing with it, `stack.settle()` waits for koordui to catch up."""
    return stack.plane.client


@pytest.fixture
def cluster(stack):
    return Cluster.objects.get(name=CLUSTER)


@pytest.fixture
def admin(stack):
    return people.user("admin", "admin")


@pytest.fixture
def api(admin):
    return people.rest(admin)


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        stop = pytest.fail if os.environ.get("KOORDUI_REQUIRE_BROWSER") else pytest.skip
        stop("Browser tests need Chromium on PATH. On Debian: apt-get install chromium")
    expect.set_options(timeout=15_000)
    # Playwright runs an event loop in this thread, which Django would take for asynchronous code.
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, stack):
    """``visit(user)`` opens a page. A test that expects a console error takes it out of ``visit.faults``."""
    with contextlib.closing(Visits(browser, stack.url)) as visits:
        yield visits
        faults = list(visits.faults)
    assert not faults
