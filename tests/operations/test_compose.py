"""docker-compose.yml, as Compose reads it, run as plain processes. No image is built."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import urllib3

from koordui.cli.supervisor import commands
from koordui.sandbox import programs
from koordui.sandbox.postgres import Postgres
from koordui.sandbox.processes import Child, free_ports, stop
from tests import people
from tests.builders import quota
from tests.operations import remote
from tests.stack import eventually

ROOT = Path(__file__).parents[2]


def services(folder, *options, **variables):
    shutil.copy(ROOT / "docker-compose.yml", folder)
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    command = [programs.find("docker-compose"), *options, "config", "--format", "json"]
    output = subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, capture_output=True, text=True, check=True)
    return json.loads(output.stdout.replace("$$", "$"))["services"]


class Host:
    """Stands in for Docker: a service's addresses and paths become local ones, and the rest is as written."""

    def __init__(self, folder, defined, local):
        self.folder, self.defined, self.local = folder, defined, local
        self.path = os.pathsep.join([str(folder), str(programs.find("redis-server").parent), os.defpath])
        (folder / "koordui").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m koordui "$@"\n')
        (folder / "koordui").chmod(0o700)

    def _placed(self, name, command):
        service = self.defined[name]
        mounted = {volume["target"]: volume["source"] for volume in service.get("volumes", [])}
        local = {"/tmp": str(self.folder / name), **mounted, **self.local}

        def moved(text):
            return re.sub("|".join(map(re.escape, local)), lambda found: local[found[0]], text)

        environment = {key: moved(value) for key, value in service["environment"].items()} | {"PATH": self.path}
        return [moved(word) for word in command], {"env": environment, "cwd": ROOT}

    def start(self, name, log=""):
        command, options = self._placed(name, self.defined[name]["command"])
        return Child(command, self.folder / f"{log or name}.log", name, **options)

    def run(self, name, *command):
        command, options = self._placed(name, command or self.defined[name]["command"])
        return subprocess.run(command, capture_output=True, text=True, **options)

    def healthy(self, name):
        return self.run(name, *self.defined[name]["healthcheck"]["test"][1:]).returncode == 0

    def lines(self, name):
        # Celery says farewell on standard output, which this file holds too.
        log = (self.folder / f"{name}.log").read_text().replace("\nworker: Warm shutdown (MainProcess)\n", "")
        return [json.loads(line) for line in log.splitlines()]


def test_the_demo_needs_no_secret_and_nothing_else_starts_without_them(tmp_path):
    defined = services(tmp_path, "--profile", "demo")
    assert defined.keys() == {*commands(""), "migrate", "postgres", "redis", "demo"}
    assert "depends_on" not in defined["demo"]
    assert defined["postgres"]["environment"]["POSTGRES_PASSWORD"] == ""
    assert {port["host_ip"] for service in defined.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    host = Host(tmp_path, defined, {})
    assert "Set KOORDUI_SECRET_KEY" in host.run("web").stderr
    assert "Set REDIS_PASSWORD" in host.run("redis").stderr


def test_the_services_carry_an_edit_to_the_cluster_and_log_it(stack, kube, tmp_path):
    kube.create(quota("team", min=1, max=10))
    children = []
    with Postgres() as postgres, contextlib.ExitStack() as exits:
        exits.callback(stop, children)
        with psycopg.connect(postgres.url, autocommit=True) as connection:
            connection.execute("CREATE DATABASE koordui")
        secrets = {
            "POSTGRES_PASSWORD": urlsplit(postgres.url).password,
            "REDIS_PASSWORD": "r3dis",
            "KOORDUI_SECRET_KEY": 50 * "k",
        }
        defined = services(tmp_path, KUBECONFIG_FILE=stack.plane.kubeconfig, **secrets)
        redis, web = free_ports(2)
        local = {
            "postgres:5432": f"127.0.0.1:{postgres.port}",
            "redis:6379": f"127.0.0.1:{redis}",
            "--port 6379": f"--bind 127.0.0.1 --port {redis}",
            "6379": str(redis),
            "0.0.0.0:8000": f"127.0.0.1:{web}",
        }
        host = Host(tmp_path, defined, local)

        children += [host.start("migrate", f"migrate-{number}") for number in range(3)]
        assert [child.process.wait(180) for child in children] == [0, 0, 0]
        assert sum("admin was created" in child.log.read_text() for child in children) == 1
        assert not host.healthy("watcher") and not host.healthy("web")
        for names in ["redis"], commands(""):
            children += [host.start(name) for name in names]
            for name in names:
                eventually(lambda name=name: host.healthy(name), timeout=120, pause=1)

        token = host.run("web", "koordui", "token", "admin").stdout.strip()
        send = remote.client(f"http://127.0.0.1:{web}{people.API}", token)
        eventually(lambda: send("GET", "/").json()["synced"], timeout=90)
        edit = send("PATCH", "/quotas/team/", {"min": {"cpu": 2}})
        assert edit.status == 200
        assert kube.get("ElasticQuota", "team", "default")["spec"]["min"] == {"cpu": "2"}
        style = re.search(r'href="(/static/[^"]+)', urllib3.request("GET", f"http://127.0.0.1:{web}/").data.decode())
        assert send("GET", f"http://127.0.0.1:{web}{style[1]}").status == 200
        assert host.run("watcher", "koordui", "doctor", "--access", "control").returncode == 0

    logged = {name: host.lines(name) for name in commands("")}
    stored, request = [line for line in logged["web"] if line.get("request_id") == edit.headers["X-Request-ID"]]
    assert (request["method"], request["status"], request["user"]) == ("PATCH", 200, "admin")
    assert [line["state"] for line in logged["apply"] if line.get("change") == stored["change"]] == ["applied"]
    assert not [secret for secret in (token, *secrets.values()) if secret in str(logged)]
