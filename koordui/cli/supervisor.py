"""Runs koordui's processes, restarts those that die, and stops them all together."""

import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from koordui import environment
from koordui.cli import CommandError, data_dir
from koordui.cli.address import Address
from koordui.cli.preload import preload
from koordui.cluster.thread_limits import APPLY_THREADS, WEB_THREADS
from koordui.sandbox.forks import ForkedChild, ForkedProgram
from koordui.sandbox.processes import Server, stop
from koordui.sandbox.redis import Redis

MAX_BACKOFF = 30


def commands(listen: str) -> dict[str, list[str]]:
    """The processes of a koordui that serves on HOST:PORT, by name. They take their settings from the environment."""
    worker = "celery --quiet -A koordui.celery worker --without-gossip --without-mingle --without-heartbeat"
    modules = {
        "web": f"gunicorn koordui.wsgi --bind {listen} --worker-class gthread --workers 2 --threads {WEB_THREADS}"
        " --preload --graceful-timeout 8 --no-control-socket --log-level warning",
        "watcher": "django watch",
        "compute": f"{worker} -Q compute -n compute@%h --pool threads --concurrency 8",
        "apply": f"{worker} -Q apply -n apply@%h --pool threads --concurrency {APPLY_THREADS}",
        "control": f"{worker} -Q control -n control@%h --pool threads --concurrency 4",
        "beat": "celery --quiet -A koordui.beat beat",
    }
    return {name: [sys.executable, "-m", *line.split()] for name, line in modules.items()}


def say(text: str) -> None:
    print(text, flush=True)


@dataclass
class SupervisedServer:
    """A server that is started again when it dies, after a delay that doubles while it keeps dying."""

    server: Server
    delay: float = 0
    started: float = 0
    due: float = 0

    def restart_if_dead(self, now: float) -> None:
        if self.server.running:
            return
        if child := self.server.child:
            steady = now - self.started > MAX_BACKOFF
            self.delay = 0.5 if steady else min(2 * self.delay, MAX_BACKOFF)
            self.due = now + self.delay
            self.server.stop()
            status = child.process.returncode
            cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            print(f"koordui: {self.server.name} {cause}; restarting it in {self.delay:g} s.", file=sys.stderr)
        elif now >= self.due:
            self.started = now
            self.server.launch()


class Supervisor:
    def __init__(self, data: Path, address: Address) -> None:
        self.data, self.address = data, address
        self.dependencies: list[Server] = []
        """The servers that koordui's processes need. They are stopped last, in reverse order."""
        self._programs: list[Server] = []

    def prepare(self, *options: str) -> None:
        """Start Redis unless REDIS_URL is set, bring the database up to date, and check the clusters."""
        if not environment.text("REDIS_URL"):
            redis = Redis(self.data)
            self.dependencies.append(redis)
            redis.start()
            os.environ["REDIS_URL"] = redis.url
        preload()
        # In a process of its own, so that this one has no connection or thread when it forks the others.
        child = ForkedChild([sys.executable, "-m", "koordui.cli.prepare", *options], "prepare")
        try:
            if child.process.wait():
                raise CommandError("Not started.")
        finally:
            child.kill()

    def serve(self) -> NoReturn:
        self._programs = [ForkedProgram(name, command) for name, command in commands(str(self.address)).items()]
        web, *_ = [program.launch() for program in self._programs]
        web.wait_until(self.address.health)
        self._announce()
        supervised = [SupervisedServer(server) for server in self.dependencies + self._programs]
        while True:
            time.sleep(0.25)
            for server in supervised:
                server.restart_if_dead(time.monotonic())

    def stop(self) -> None:
        stop(program.child for program in self._programs if program.child)
        for server in reversed(self.dependencies):
            server.stop()

    def _announce(self) -> None:
        program = sys.argv[0] if Path(sys.argv[0]).name == "koordui" else f"{sys.executable} -m koordui"
        arguments = f"admin --data-dir {shlex.quote(str(self.data))}"
        url = environment.text("KOORDUI_URL")
        unshown = self.data / data_dir.UNSHOWN_PASSWORD
        if unshown.exists():
            password = f"Password:   {unshown.read_text()}\n              It is shown only this once."
        else:
            password = f"Locked out? {program} password {arguments}"
        say(
            f"\nkoordui is serving at {url}\n\n"
            f"  User:       admin\n"
            f"  {password}\n"
            f"  API token:  {program} token {arguments}\n\n"
            "Ctrl-C stops it."
        )
        unshown.unlink(missing_ok=True)


@contextlib.contextmanager
def supervising(data: Path, listen: Address) -> Iterator[Supervisor]:
    """Lock the data folder during the block, and then stop every process. SIGINT and SIGTERM end the block."""
    _on_stop_signals(signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), data_dir.locked(data):
        supervisor = Supervisor(data, listen.checked())
        data_dir.use(data)
        os.environ["KOORDUI_ALLOWED_HOSTS"] = os.environ.get("KOORDUI_ALLOWED_HOSTS") or listen.allowed_hosts
        if not environment.text("KOORDUI_URL"):
            os.environ["KOORDUI_URL"] = f"http://{supervisor.address.local}/"
        try:
            yield supervisor
        finally:
            # A second signal ends this process at once, and with it every child.
            _on_stop_signals(signal.SIG_DFL)
            supervisor.stop()


def _on_stop_signals(handler: "signal._HANDLER") -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, handler)
