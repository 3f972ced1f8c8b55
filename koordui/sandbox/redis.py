"""A real Redis that only this user can reach. It saves nothing to disk, since koordui needs nothing in it."""

import os
import re
import socket
from pathlib import Path

from koordui.core.digests import digest
from koordui.sandbox import programs
from koordui.sandbox.processes import Child, Server, StartError, private_folder

# A socket address holds about 100 bytes, and clients disagree on how to unquote one in a URL.
_USABLE_ADDRESS = re.compile(r"[A-Za-z0-9_./-]{1,100}")


class Redis(Server):
    """`url` is the value for REDIS_URL."""

    def __init__(self, folder: Path) -> None:
        super().__init__("redis-server")
        self.folder = private_folder(folder)
        self.socket = _socket_path(self.folder)
        self.url = f"unix://{self.socket}"

    def spawn(self) -> Child:
        options = ["--port", "0", "--unixsocket", str(self.socket), "--unixsocketperm", "600", "--save", ""]
        return Child([programs.find("redis-server"), *options], self.folder / "redis.log", cwd=self.folder)

    def ready(self) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(5)
            connection.connect(str(self.socket))
            connection.sendall(b"PING\r\n")
            return connection.recv(16).startswith(b"+PONG")


def _socket_path(folder: Path) -> Path:
    if _USABLE_ADDRESS.fullmatch(str(folder / "redis.sock")):
        return folder / "redis.sock"
    # Derived from the folder, so that every command on that folder finds the same socket.
    short = Path("/tmp", f"koordui-{os.getuid()}")
    short.mkdir(mode=0o700, exist_ok=True)
    if short.is_symlink() or short.stat().st_uid != os.getuid():
        raise StartError(f"{short} belongs to another user. Remove it, or use a data folder with a short, plain path.")
    return private_folder(short) / f"{digest(ascii(str(folder)))}.sock"
