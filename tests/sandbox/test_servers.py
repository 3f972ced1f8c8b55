import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest
import redis

from koordui.sandbox import programs
from koordui.sandbox.postgres import Postgres
from koordui.sandbox.processes import Child, StartError, private_folder
from koordui.sandbox.redis import Redis

pytestmark = pytest.mark.system


@pytest.mark.parametrize("name", ["short", "long" * 40, "with space & 100%"])
def test_redis_serves_on_a_private_socket_whatever_the_folder(tmp_path, name):
    with Redis(tmp_path / name) as server, redis.from_url(server.url) as client:
        assert client.ping()
        assert server.socket.stat().st_mode & 0o077 == 0
        assert psutil.Process(server.child.process.pid).net_connections("inet") == []


def test_redis_starts_over_the_socket_of_a_killed_one(tmp_path):
    with Redis(tmp_path) as server:
        server.child.kill()
        assert server.socket.exists()
        server.start()
        assert server.ready()


def test_postgres_keeps_its_data_across_a_restart_and_wants_its_password():
    with Postgres() as server:
        with psycopg.connect(server.url) as connection:
            connection.execute("create table kept as select 7")
        server.start()
        with psycopg.connect(server.url) as connection:
            assert connection.execute("table kept").fetchall() == [(7,)]
        with pytest.raises(psycopg.OperationalError, match="password"):
            psycopg.connect(server.url, password="wrong")
    assert not server.folder.exists()


def test_a_child_that_dies_while_starting_is_reported_with_its_last_words(tmp_path):
    child = Child(["sh", "-c", "echo no room >&2; exit 3"], tmp_path / "log")
    with pytest.raises(StartError, match=r"(?s)status 3.*no room"):
        child.wait_until(lambda: False)


def test_grandchildren_end_when_the_parent_is_killed():
    script = "from koordui.sandbox.processes import Child; c = Child(['sh', '-c', 'sleep 600 & echo; wait']); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        while len(psutil.Process(parent.pid).children(recursive=True)) < 3:
            pass
        parent.kill()
        # The pipe closes only when `sleep`, which shares it, has gone.
        assert parent.communicate(timeout=30)[0] == b""


def test_a_shared_folder_is_not_made_private(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(StartError, match="shared between users"):
        private_folder(tmp_path)
    assert tmp_path.stat().st_mode & 0o7777 == 0o1777


def test_a_program_is_installed_once_however_many_ask(tmp_path, capsys):
    with ThreadPoolExecutor() as pool:
        [path] = set(pool.map(programs.install, ["redis-server"] * 3, [tmp_path] * 3))
    assert subprocess.check_output([path, "--version"]).startswith(b"Redis server")
    assert capsys.readouterr().err.count("installing it from conda-forge") == 1


def test_a_program_on_path_is_preferred(tmp_path, monkeypatch):
    (tmp_path / "etcd").touch(mode=0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert programs.find("etcd") == tmp_path / "etcd"
