import contextlib
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import threading
import urllib.request

import psutil
import pytest

from tests.stack import eventually


class Koordui:
    """A `koordui` command running as a user would run it, with none of the test run's own settings."""

    program = (sys.executable, "-m", "koordui")

    def __init__(self, *arguments, **settings):
        own = ("KOORDUI_", "DJANGO_", "DATABASE_URL", "REDIS_URL", "KUBE")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(own)} | settings
        command = [*self.program, *map(str, arguments)]
        self.process = psutil.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self.output, self.data = "", arguments[arguments.index("--data-dir") + 1]
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line.decode()

    def serving(self):
        eventually(lambda: "Ctrl-C" in self.output or not self._reader.is_alive(), timeout=180)
        assert "Ctrl-C" in self.output, self.output
        self.url = re.search(r"serving at (\S+)/", self.output)[1]
        return self

    @property
    def password(self):
        return (found := re.search(r"Password: +(\S+)", self.output)) and found[1]

    def cluster(self):
        """The row of its one cluster."""
        with contextlib.closing(sqlite3.connect(self.data / "koordui.sqlite3")) as database:
            database.row_factory = sqlite3.Row
            return dict(database.execute("SELECT * FROM cluster_cluster").fetchone())

    def synced(self):
        eventually(lambda: self.cluster()["synced"], timeout=90)
        return self

    def get(self, path, token):
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(self.url + path, headers=headers)) as response:
            return json.load(response)

    def end(self, number=None):
        """Its exit status, once it and every process that it started have gone."""
        family = self.process.children(recursive=True) if number else []
        if number:
            self.process.send_signal(number)
        status = self.process.wait(180)
        eventually(lambda: not any(map(alive, family)))
        self._reader.join()
        return status


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def koordui():
    """Starts commands. Those that serve get a free port, unless one is given."""
    started = []

    def start(command, *arguments, **settings):
        listen = ["--listen", "127.0.0.1:0"] if command in ("up", "demo") else []
        started.append(Koordui(command, *listen, *arguments, **settings))
        return started[-1]

    yield start
    for running in started:
        if running.process.poll() is None:
            running.end(signal.SIGKILL)
