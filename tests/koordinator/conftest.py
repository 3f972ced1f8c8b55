"""These tests run Koordinator's own programs. CONTRIBUTING.md says how to provide them."""

import os
from collections import Counter
from pathlib import Path

import pytest

from tests.koordinator import programs


def pytest_runtest_setup():
    folder = os.environ.get(programs.FOLDER_VARIABLE)
    if not folder:
        pytest.skip(f"Set {programs.FOLDER_VARIABLE} to a folder that has koord-scheduler and koord-manager.")
    for name in ("koord-scheduler", "koord-manager"):
        if not os.access(Path(folder) / name, os.X_OK):
            pytest.fail(f"{programs.FOLDER_VARIABLE} is {folder}, which has no program {name}.", pytrace=False)
    if not Path("/proc/self/net/tcp").exists():
        pytest.skip("These tests need Linux, to check that the programs listen only on loopback.")


def pytest_generate_tests(metafunc):
    """A test with a `seed` runs for as many seeds as its module's ``SEEDS``, unless the environment says otherwise."""
    if "seed" in metafunc.fixturenames:
        first = int(os.environ.get("KOORDUI_KOORDINATOR_FIRST_SEED", 0))
        count = int(os.environ.get("KOORDUI_KOORDINATOR_SEEDS", metafunc.module.SEEDS))
        metafunc.parametrize("seed", range(first, first + count))


def pytest_terminal_summary(terminalreporter):
    outcomes = {"passed": "agree", "failed": "disagree", "xfailed": "not decided by the state"}
    counts = {}
    for outcome, wording in outcomes.items():
        for report in terminalreporter.getreports(outcome):
            counts.setdefault(Path(report.fspath).name, Counter())[wording] += 1
    if counts:
        terminalreporter.section("agreement with Koordinator")
    for file, tally in sorted(counts.items()):
        terminalreporter.line(f"{file}: " + ", ".join(f"{count} {wording}" for wording, count in tally.items()))


@pytest.fixture
def start_manager(stack, tmp_path):
    """``start_manager(*controllers)`` runs koord-manager beside the whole koordui, until the test ends."""
    programs.prepare(stack.plane)
    started = []

    def start(*controllers, **options):
        started.append(programs.KoordManager(stack.plane, tmp_path, controllers, **options))
        started[-1].start()

    yield start
    for manager in started:
        manager.stop()


@pytest.fixture
def scheduler(stack, tmp_path):
    """A koord-scheduler beside the whole koordui. The test starts it."""
    programs.prepare(stack.plane)
    program = programs.KoordScheduler(stack.plane, tmp_path)
    yield program
    program.stop()
