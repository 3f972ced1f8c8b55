import pytest

from tests.cli.conftest import koordui  # noqa: F401


@pytest.fixture
def finished(koordui):  # noqa: F811
    """Runs a command to its end, checks its exit status, and gives its output."""

    def run(*arguments, status=0, **settings):
        command = koordui(*arguments, **settings)
        assert command.end() == status, command.output
        assert "Traceback" not in command.output
        return command.output

    return run
