"""A throwaway PostgreSQL on loopback, for tests and benchmarks."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import psycopg

from koordui.sandbox import programs
from koordui.sandbox.processes import Child, Server, StartError, free_ports


class Postgres(Server):
    """`url` is the value for DATABASE_URL. The data outlasts `stop`, and is removed at the end of a `with` block."""

    stop_signal = signal.SIGINT

    def __init__(self) -> None:
        super().__init__("postgres")
        self.folder = Path(tempfile.mkdtemp(prefix="koordui-postgres-"))
        self.port, self._password = free_ports()[0], secrets.token_hex(16)
        self.url = f"postgres://koordui:{self._password}@127.0.0.1:{self.port}/postgres"
        self._options: dict[str, Any] = {"cwd": self.folder}
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)

    def spawn(self) -> Child:
        program = self._program()
        if not (self.folder / "data").exists():
            self._initialise(program.with_name("initdb"))
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return Child([program, *options], self.folder / "postgres.log", **self._options)

    def ready(self) -> bool:
        try:
            psycopg.connect(self.url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True

    def _program(self) -> Path:
        # Debian keeps the server off PATH.
        if debian := sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres")):
            return debian[-1]
        if "user" in self._options and not shutil.which("postgres"):
            # The account that runs it cannot read root's cache.
            return programs.install("postgres", self.folder / "programs")
        return programs.find("postgres").resolve()

    def _initialise(self, initdb: Path) -> None:
        password = self.folder / "password"
        password.write_text(self._password)
        password.chmod(0o644)
        options = ["-D", "data", "-U", "koordui", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]
        result = subprocess.run([initdb, *options, "--pwfile", password], capture_output=True, **self._options)
        if result.returncode:
            raise StartError(f"initdb failed: {result.stderr.decode()}")

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)
