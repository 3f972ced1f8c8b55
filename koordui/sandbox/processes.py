"""Starts child processes that never outlive their parent, and waits until they are ready."""

import contextlib
import os
import signal
import socket
import stat
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from koordui.sandbox.forks import Fork

# The parent holds the other end of standard input, so `read` returns when it dies, even by SIGKILL.
_GUARD = 'read _; kill -s KILL -- "-$0" 2>/dev/null'


class StartError(Exception):
    """Something could not start. The message names the cause and, where there is one, the remedy."""


class Child:
    """A command in a process group of its own. The whole group ends when it is stopped or this process dies."""

    def __init__(self, command: Sequence[str | Path], log: Path | None = None, name: str = "", **options: Any) -> None:
        """Output overwrites `log`, or else goes to this process's output. `options` are passed to Popen."""
        self.name, self.log = name or Path(command[0]).name, log
        self.process = self._start(command, **options)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _start(self, command: Sequence[str | Path], **options: Any) -> "subprocess.Popen[bytes] | Fork":
        with self.log.open("wb") if self.log else contextlib.nullcontext() as output:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
            )

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def wait_until(self, ready: Callable[[], object], timeout: float = 120) -> None:
        """Poll `ready`, which may raise OSError for "not yet". Stops the child and raises if it is never ready."""
        deadline = time.monotonic() + timeout
        while self.running and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if ready():
                    return
            time.sleep(0.05)
        cause = f"was not ready after {timeout:g} s" if self.running else f"ended with status {self.process.returncode}"
        stop([self], grace=0)
        tail = self.log.read_text(errors="replace").splitlines()[-10:] if self.log else []
        raise StartError("\n  ".join([f"{self.name} {cause}." + (f" The end of {self.log}:" if tail else ""), *tail]))

    def kill(self) -> None:
        """Kill every process that is left in the group."""
        if self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self._guard.kill()
            self._guard.communicate()
        self.process.wait()


def stop(children: Iterable[Child], grace: float = 10, ask: signal.Signals = signal.SIGTERM) -> None:
    """Ask all of them to end, and kill those that have not within `grace` seconds."""
    children = list(children)
    for child in children:
        child.process.send_signal(ask)
    deadline = time.monotonic() + grace
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
        child.kill()


class Server:
    """One program that can be started, stopped and started again. As a context manager, it runs during the block."""

    grace: float = 10
    stop_signal = signal.SIGTERM
    child: Child | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    def spawn(self) -> Child:
        raise NotImplementedError

    def ready(self) -> bool:
        return True

    @property
    def running(self) -> bool:
        return self.child is not None and self.child.running

    def start(self) -> None:
        """Returns once it is ready. A server that is already running is restarted."""
        self.launch().wait_until(self.ready)

    def launch(self) -> Child:
        """Start without waiting."""
        self.stop()
        self.child = self.spawn()
        return self.child

    def stop(self) -> None:
        if self.child:
            stop([self.child], self.grace, self.stop_signal)
            self.child = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Program(Server):
    """A command with no readiness check. Its output goes to this process's output."""

    def __init__(self, name: str, command: Sequence[str | Path]) -> None:
        super().__init__(name)
        self.command = command

    def spawn(self) -> Child:
        return Child(self.command, name=self.name)


def free_ports(count: int = 1) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def private_folder(folder: Path) -> Path:
    """Create `folder` if it is missing, make it private to its owner, and return its absolute path."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & stat.S_ISVTX:
        raise StartError(
            f"{folder} is shared between users. Name a folder that is only for koordui, such as {folder / 'koordui'}."
        )
    # OpenShift chooses a user who may write to the image's folder through its group, but does not own it.
    if folder.stat().st_uid == os.geteuid() or folder.stat().st_mode & stat.S_IRWXO:
        folder.chmod(0o700)
    return folder.resolve()


def write_secret(path: Path, content: bytes) -> None:
    """Replace the file atomically, with one that only its owner can read."""
    draft = path.with_name(f"{path.name}.new")
    draft.touch(mode=0o600)
    draft.write_bytes(content)
    draft.replace(path)
