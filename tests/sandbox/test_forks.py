"""The parent is a script, since pytest's own process has threads."""

import subprocess
import sys

import pytest

PARENT = """
import sys
from koordui.sandbox.forks import ForkedChild
from koordui.sandbox.processes import stop

def start(*arguments):
    return ForkedChild([sys.executable, "-m", "forked", *arguments], "test")
"""


@pytest.fixture
def output(tmp_path):
    """What the parent and its forks print. It is complete only when all of them have ended."""

    def run(parent, module):
        (tmp_path / "forked.py").write_text(f"import signal, sys, time\n{module}")
        command = [sys.executable, "-c", f"{PARENT}\nsys.path.append({str(tmp_path)!r})\n{parent}"]
        return subprocess.run(command, input="typed", capture_output=True, text=True, timeout=60).stdout.split()

    return run


@pytest.mark.parametrize(("end", "status"), [("", "0"), ("sys.exit(3)", "3"), ("raise KeyError", "1")])
def test_a_fork_gets_its_arguments_and_no_input_and_runs_none_of_its_parents_cleanup(output, end, status):
    parent = "try: print(start('a', 'b').process.wait())\nfinally: print('cleanup')"
    assert output(parent, f"print(*sys.argv[1:], open(0).read())\n{end}") == ["a", "b", status, "cleanup"]


def test_a_fork_can_be_stopped_at_once_whatever_its_parent_does_on_signals(output):
    parent = (
        "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "stop([child := start()]); print(child.process.returncode)"
    )
    assert output(parent, "time.sleep(100)") == ["-15"]


def test_a_fork_that_does_not_stop_is_killed(output):
    parent = "import signal; stop([child := start()], 0.1, signal.SIGSTOP); print(child.process.returncode)"
    assert output(parent, "time.sleep(100)") == ["-9"]


def test_no_fork_outlives_its_parent(output):
    parent = "import os; children = start(), start(); print('started', flush=True); os.kill(os.getpid(), 9)"
    assert output(parent, "time.sleep(100)") == ["started"]
