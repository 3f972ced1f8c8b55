"""Fixtures, and the tier that a test belongs to because of the fixtures that it uses."""

import contextlib
import gc
import os
import shutil

import pytest
from django.conf import settings
from django.test import override_settings
from playwright.sync_api import expect, sync_playwright

from koordui import bootstrap
from koordui.cluster.models import Cluster
from tests import openapi, people
from tests.browsing import Visits
from tests.database import CLUSTER, Database
from tests.stack import Stack, WatchedMirror

TIERS = {
    "browser": {"browser"},
    "cluster": {"running_stack"},
    "system": {"koordui", "install", "plane"},
    "database": {"mirror"},
}
"""A test is in the first tier whose marker it has or one of whose fixtures it uses, and otherwise it is ``pure``."""
SLOWEST_FIRST = ("resilience", "cli", "urls", "operations", "changes", "policies")
"""Parallel workers start with the files of these folders, so that none is left with a long one at the end."""


def tier(item):
    for name, fixtures in TIERS.items():
        if item.get_closest_marker(name) or fixtures.intersection(item.fixturenames):
            return name
    return "pure"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        item.add_marker(tier(item))
    if hasattr(config, "workerinput"):
        rank = {folder: index for index, folder in enumerate(SLOWEST_FIRST)}
        items.sort(key=lambda item: rank.get(item.path.parent.name, len(rank)))


def pytest_collection_finish():
    """Keep the garbage collector from walking through all the imported modules again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """``-n auto`` is one more than there are cores, since a test of the stack waits for much of its time."""
    return min(os.cpu_count() + 1, 8) if config.option.numprocesses == "auto" else None


@pytest.fixture(autouse=True)
def _pure_tests_have_no_database(request, django_db_blocker):
    with django_db_blocker.block() if tier(request.node) == "pure" else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _rest_responses_match_the_schema():
    yield
    found, openapi.MISMATCHES[:] = openapi.MISMATCHES[:], []
    if found:
        pytest.fail("\n".join(["Responses differ from the OpenAPI schema:", *dict.fromkeys(found)]), pytrace=False)


@pytest.fixture(scope="session")
def static_files():
    bootstrap.collect_static()


@pytest.fixture(scope="session")
def database_server(django_db_blocker):
    with django_db_blocker.unblock(), settings.POSTGRES or contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def unwatched_database(database_server, static_files):
    return Database()


@pytest.fixture(scope="session")
def running_stack(database_server, static_files):
    with contextlib.ExitStack() as exits:
        yield Stack(exits)


@pytest.fixture
def stack(running_stack):
    """A whole koordui and a real API server, both empty. A test needs it to apply a change or to call the server."""
    running_stack.reset()
    return running_stack


@pytest.fixture
def kube(stack):
    """Stands in for kubectl. After writing with it, `stack.settle()` waits for koordui to catch up."""
    return stack.plane.client


@pytest.fixture
def mirror(request):
    """An empty koordui. Give it objects with `create`, `patch` and `delete`, and call `settle` before reading.

    The objects go through the API server if the test also uses `stack`, and otherwise straight into the database.
    """
    if "running_stack" in request.fixturenames:
        yield WatchedMirror(request.getfixturevalue("stack"))
        return
    with (
        override_settings(PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"]),
        request.getfixturevalue("unwatched_database").emptied_afterwards() as mirror,
    ):
        yield mirror


@pytest.fixture
def cluster(mirror):
    return Cluster.objects.get(name=CLUSTER)


@pytest.fixture
def admin(mirror):
    return people.user("admin", "admin")


@pytest.fixture
def api(admin):
    return people.rest(admin)


@pytest.fixture(scope="session")
def browser():
    # The headless shell opens a page in a quarter of the time that the whole browser needs.
    found = filter(None, map(shutil.which, ("chromium-headless-shell", "chromium", "chromium-browser")))
    if not (chromium := next(found, None)):
        stop = pytest.fail if os.environ.get("KOORDUI_REQUIRE_BROWSER") else pytest.skip
        stop("Browser tests need Chromium on PATH. On Debian: apt-get install chromium-headless-shell")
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
