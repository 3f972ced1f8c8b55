"""PostgreSQL with a role that has few rights, Redis over TLS, and Redis behind Sentinel."""

import contextlib
import gzip
import json
import signal
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import quote

import psycopg
import pytest
import redis
from django.conf import settings

from koordui.cli.supervisor import commands
from koordui.sandbox import programs
from koordui.sandbox.certificates import self_signed
from koordui.sandbox.postgres import Postgres
from koordui.sandbox.processes import Child, free_ports, stop
from tests.operations.test_releases import RELEASES
from tests.stack import eventually

PASSWORD = "s3/c#r?e;t@"
_SEARCH = """
from django.db import connection
from django.db.models import Q
from koordui.audit import search
from koordui.audit.models import AuditEntry
found = search.matching(AuditEntry.objects.all(), search.Partition(Q()), ["LAUNCH"], [])
connection.cursor().execute("SET enable_seqscan = off")
print([entry.action for entry in found], "audit_text" in found.order_by().explain())
"""
_CONNECT = """
from django.core.cache import cache
from koordui.celery import app
for connect in lambda: cache.get("ping"), lambda: app.send_task("nothing", retry=False):
    try:
        connect()
        print("connected")
    except Exception as error:
        print(error)
"""


def run_in_django(script, folder, **variables):
    environment = settings.ENVIRONMENT | {"KOORDUI_DATA_DIR": str(folder), "DATABASE_URL": ""} | variables
    command = [sys.executable, "-c", f"import django; django.setup()\n{script}"]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def test_a_role_that_cannot_create_pg_trgm_installs_restores_and_gets_the_index_later(finished, tmp_path):
    old, backup, kubeconfig = tmp_path / "old", tmp_path / "backup", tmp_path / "kubeconfig"
    old.mkdir()
    (old / "koordui.sqlite3").write_bytes(gzip.decompress((RELEASES / "0.1.0.sqlite3.gz").read_bytes()))
    finished("backup", backup, "--data-dir", old)
    # An earlier release would have listed the migration that needs the extension.
    content = gzip.decompress(backup.read_bytes())
    assert b'["audit","0001_without_extension"]' in content
    backup.write_bytes(gzip.compress(content.replace(b"0001_without_extension", b"0001_initial")))
    kubeconfig.write_text(json.dumps({"current-context": "test", "contexts": [{"name": "test", "context": {}}]}))

    with Postgres() as postgres, psycopg.connect(postgres.url, autocommit=True) as owner:
        owner.execute(f"CREATE ROLE narrow LOGIN PASSWORD '{PASSWORD}'; GRANT CREATE ON SCHEMA public TO narrow")
        url = f"postgres://narrow:{PASSWORD}@127.0.0.1:{postgres.port}/postgres"

        def run(*arguments, status=0):
            given = {"DATABASE_URL": url, "KOORDUI_KUBECONFIG": str(kubeconfig)}
            return finished(*arguments, "--data-dir", tmp_path / "data", status=status, **given)

        assert "CREATE EXTENSION pg_trgm" in run("migrate")
        assert "note  database: PostgreSQL, up to date. Searching" in run("doctor", status=1)
        run("restore", backup, "--replace")
        assert run_in_django(_SEARCH, tmp_path, DATABASE_URL=url) == ["['quota.update'] False"]

        owner.execute("CREATE SCHEMA extensions; GRANT USAGE ON SCHEMA extensions TO narrow")
        owner.execute("CREATE EXTENSION pg_trgm SCHEMA extensions")
        assert "pg_trgm" not in run("migrate")
        assert run_in_django(_SEARCH, tmp_path, DATABASE_URL=url) == ["['quota.update'] True"]


@pytest.fixture
def start_redis(tmp_path):
    """Starts a server that takes only TLS. Its certificate is for 127.0.0.1 and localhost, so not for 127.0.0.2."""
    certificate, key = self_signed(tmp_path, "redis")
    children = []

    def start(*lines, options=()):
        [port] = free_ports()
        tls = [f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}", "tls-auth-clients no"]
        tls += ["port 0", f"tls-ca-cert-file {certificate}", "tls-replication yes"]
        config = tmp_path / f"{port}.conf"
        config.write_text("\n".join(["bind 127.0.0.1 127.0.0.2", f'requirepass "{PASSWORD}"', *tls, *lines]))
        child = Child([programs.find("redis-server"), config, *options], tmp_path / f"{port}.log", cwd=tmp_path)
        children.append(child)
        client = redis.Redis("127.0.0.1", port, password=PASSWORD, ssl=True, ssl_ca_certs=certificate, retry=None)

        def ready():
            with contextlib.suppress(redis.ConnectionError):
                return client.ping()

        child.wait_until(ready)
        return SimpleNamespace(port=port, client=client, child=child, trusted=f"ssl_ca_certs={certificate}")

    yield start
    stop(children, grace=0)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("127.0.0.1:{port}/1", "self-signed certificate"),
        ("127.0.0.1:{port}/1?{trusted}", "connected"),
        ("127.0.0.2:{port}/1?{trusted}", "IP address mismatch"),
        ("127.0.0.2:{port}/1?{trusted}&ssl_check_hostname=false", "connected"),
        ("127.0.0.2:{port}/1?ssl_cert_reqs=CERT_NONE", "connected"),
    ],
)
def test_the_cache_and_celery_both_verify_redis(address, expected, start_redis, tmp_path):
    url = f"rediss://:{PASSWORD}@{address.format_map(vars(start_redis()))}"
    cache, celery = run_in_django(_CONNECT, tmp_path, REDIS_URL=url)
    assert expected in cache and expected in celery


def test_doctor_says_how_to_trust_a_private_ca(start_redis, finished, tmp_path):
    given = {"REDIS_URL": f"rediss://:{PASSWORD}@127.0.0.1:{start_redis().port}", "KUBECONFIG": str(tmp_path / "none")}
    output = finished("doctor", "--data-dir", tmp_path, status=1, **given)
    assert "add ?ssl_ca_certs=" in output and "s3" not in output


def test_beat_and_a_worker_follow_sentinel_to_a_new_primary(start_redis, tmp_path):
    primary = start_redis("repl-diskless-sync-delay 0")
    replica = start_redis(f"replicaof 127.0.0.1 {primary.port}", f'masterauth "{PASSWORD}"')
    eventually(lambda: replica.client.info()["master_link_status"] == "up")
    monitor = [f"monitor main 127.0.0.1 {primary.port} 1", f'auth-pass main "{PASSWORD}"']
    monitor += ["down-after-milliseconds main 2000", "failover-timeout main 5000"]
    sentinel = start_redis(*(f"sentinel {line}" for line in monitor), options=["--sentinel"])
    dead = start_redis(options=["--sentinel"])
    stop([dead.child], grace=0)
    url = (
        f"sentinels://:{PASSWORD}@127.0.0.1:{dead.port},127.0.0.1:{sentinel.port}/0?master_name=main&{primary.trusted}"
    )
    refusals = run_in_django(_CONNECT, tmp_path, REDIS_URL=f"{url}&sentinel_password=s3cond")
    assert len(refusals) == 2 and all("No master found" in line and "s3" not in line for line in refusals)
    url += f"&sentinel_password={quote(PASSWORD)}"

    # Its database has no tables, so each task fails. That does not matter here.
    environment = settings.ENVIRONMENT | {"KOORDUI_DATA_DIR": str(tmp_path), "DATABASE_URL": "", "REDIS_URL": url}
    beat, worker = (Child(commands("")[name], tmp_path / f"{name}.log", env=environment) for name in ("beat", "apply"))

    def await_tasks():
        def count():
            return worker.log.read_text().count("Task koordui.changes.tasks.sweep")

        before = count()
        eventually(lambda: count() > before + 1, timeout=120)

    try:
        await_tasks()
        # Like a machine that has vanished, it closes no connection.
        primary.child.process.send_signal(signal.SIGSTOP)
        eventually(lambda: "+switch-master" in sentinel.child.log.read_text(), timeout=90)
        await_tasks()
        assert run_in_django(_CONNECT, tmp_path, REDIS_URL=url) == ["connected", "connected"]
    finally:
        stop([beat, worker], grace=0)
