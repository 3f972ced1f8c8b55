"""Runs ``python -m MODULE`` in a fork of this process, which shares the modules that this one has imported."""

import gc
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from koordui.sandbox.processes import Child, Program


class ForkedChild(Child):
    """A ``python -m`` command. Only on Linux is it a fork, since macOS's system libraries can crash in one."""

    def __init__(self, command: Sequence[str | Path], name: str) -> None:
        super().__init__(command, name=name)

    def _start(self, command: Sequence[str | Path], **options: Any) -> "subprocess.Popen[bytes] | Fork":
        return Fork(command, f"koordui {self.name}") if sys.platform == "linux" else super()._start(command)


class ForkedProgram(Program):
    def spawn(self) -> Child:
        return ForkedChild(self.command, self.name)


class Fork:
    """Like `subprocess.Popen` with a new session and no input. `ps` and `top` show the first 15 bytes of `title`.

    This process must have no other thread, and no connection that the fork would go on to use.
    """

    def __init__(self, command: Sequence[str | Path], title: str) -> None:
        _python, _option, module, *arguments = self.args = list(map(str, command))
        # The collector writes to every object that it visits, so the fork would soon have its own copy of each page.
        gc.freeze()
        self._process = multiprocessing.get_context("fork").Process(target=_run, args=(module, arguments, title))
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid
        # The sentinel is one of the files that the fork closes, once it has a process group that can be signalled.
        multiprocessing.connection.wait([self._process.sentinel])

    def poll(self) -> int | None:
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(module: str, arguments: list[str], title: str) -> None:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with suppress(OSError):
        Path("/proc/self/comm").write_text(title)
    _close_inherited_files()
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _close_inherited_files() -> None:
    """The parent's locks and pipes must end with the parent. Their numbers stay taken, as objects still hold them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, nothing}:
        os.dup2(nothing, number, inheritable=number == 0)
