import contextlib

import pytest

from tests.resilience.installation import Installation

pytest.register_assert_rewrite("tests.resilience.ledger")


@pytest.fixture
def install(tmp_path_factory):
    """``install(*clusters)`` gives a migrated koordui, which has no process running yet."""
    with contextlib.ExitStack() as exits:
        yield lambda *clusters: Installation(exits, tmp_path_factory.mktemp("koordui"), *clusters)
