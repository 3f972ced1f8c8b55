"""A koordui of a test's own, run as in production: `koordui run` for each process, on PostgreSQL and Redis."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

import psycopg
import urllib3
from django.conf import settings

from koordui.cli.supervisor import commands
from koordui.cluster.models import Cluster
from koordui.cluster.watches import WATCHED_RESOURCES
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.postgres import Postgres
from koordui.sandbox.processes import Child, free_ports, stop, write_secret
from koordui.sandbox.redis import Redis
from tests.operations import remote
from tests.resilience.gateway import Gateway
from tests.stack import eventually

PATIENCE = 180
"""Seconds. It is generous, since it only ends a test that would otherwise hang."""
_KOORDUI = [sys.executable, "-m", "koordui"]
_EVERYTHING = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]


class Site:
    """A cluster. koordui reaches it through `gateway`, as a service account, and `kube` stands in for kubectl."""

    def __init__(self, exits, folder, name):
        self.name, self.plane = name, exits.enter_context(ControlPlane(folder / name, context=name))
        self.kube, self.gateway = self.plane.client, exits.enter_context(Gateway(self.plane))
        self.issue_credential()

    def issue_credential(self):
        self.account = f"koordui-{secrets.token_hex(4)}"
        self.config = json.loads(self.plane.kubeconfig_for(self.account, _EVERYTHING).read_text())
        self.config["clusters"][0]["cluster"]["server"] = self.gateway.url


class Installation:
    """A process is named as in `koordui run`, with a suffix for a replica: ``apply``, ``apply-2``."""

    def __init__(self, exits, folder, *clusters):
        self.folder, self.children, self.ports = folder, {}, {}
        self.postgres, self.redis = exits.enter_context(Postgres()), exits.enter_context(Redis(folder))
        self.sites = [Site(exits, folder, name) for name in clusters]
        self.site = self.sites[0]
        exits.callback(self.kill_all)
        self.write_kubeconfig()
        environment = settings.ENVIRONMENT | {
            "DATABASE_URL": self.postgres.url,
            "REDIS_URL": self.redis.url,
            "KOORDUI_SECRET_KEY": secrets.token_hex(32),
            "KOORDUI_DATA_DIR": str(folder),
            "KOORDUI_KUBECONFIG": str(folder / "kubeconfig"),
            "KOORDUI_CONTEXTS": ",".join(clusters),
            "KOORDUI_LEASE_SECONDS": "6",
        }
        self._options = {"env": environment, "cwd": Path(__file__).parents[2]}
        self.migrate()

    def write_kubeconfig(self):
        parts = {part: [site.config[part][0] for site in self.sites] for part in ("clusters", "users", "contexts")}
        write_secret(self.folder / "kubeconfig", json.dumps(self.site.config | parts).encode())

    def migrate(self):
        subprocess.run([*_KOORDUI, "migrate"], check=True, stdout=subprocess.DEVNULL, **self._options)
        self.token = subprocess.check_output([*_KOORDUI, "token", "admin"], text=True, **self._options).strip()

    def start(self, *names):
        """Each start has a log of its own in the folder."""
        for name in names:
            command = [*_KOORDUI, "run", name.partition("-")[0], "--data-dir", self.folder / name]
            if name.startswith("web"):
                command += ["--listen", f"127.0.0.1:{self.ports.setdefault(name, free_ports()[0])}"]
            log = self.folder / f"{name}.{len(list(self.folder.glob(f'{name}.*.log')))}.log"
            self.children[name] = Child(command, log, name, **self._options)

    def start_all(self):
        self.start(*commands(""))
        for site in self.sites:
            self.settle(site)

    def kill(self, *names):
        for name in names:
            self.children.pop(name).kill()

    def kill_all(self):
        stop(self.children.values(), grace=0)
        self.children.clear()

    def sql(self, statement, *values):
        with psycopg.connect(self.postgres.url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def holder(self, lease, site):
        """Who has that lease on the cluster now, if anyone."""
        query = (
            "SELECT holder FROM cluster_lease, cluster_cluster c"
            " WHERE c.name = %s AND cluster_lease.name = %s || '/' || c.id AND expires > now()"
        )
        return next((holder for (holder,) in self.sql(query, site.name, lease)), None)

    def request(self, method, path, body=None, *, site=None, web="web", headers=None):
        """One attempt, which gives None if no answer came. A relative path is within the cluster."""
        path = path if path.startswith("/") else f"/api/v1/clusters/{(site or self.site).name}/{path}"
        try:
            return remote.client(f"http://127.0.0.1:{self.ports[web]}", self.token)(method, path, body, headers)
        except urllib3.exceptions.HTTPError:
            return None

    def get(self, path, site=None):
        def read():
            response = self.request("GET", path, site=site)
            assert response and response.status == 200, f"GET {path}: {response and response.data}"
            return response

        return eventually(read, PATIENCE)

    def listed(self, path, site=None):
        found = []
        while True:
            page = self.get(f"{path}?limit=1000&offset={len(found)}", site).json()
            found += page["results"]
            if not page["next"]:
                return found

    def settle(self, site=None):
        """Wait until the mirror equals the cluster, for every kind, and the figures are computed from it."""
        site = site or self.site
        eventually(lambda: (now := self.get("", site).json())["synced"] and now["fresh"], PATIENCE)
        ((cluster,),) = self.sql("SELECT id FROM cluster_cluster WHERE name = %s", site.name)
        rows = (
            "SELECT resource, record FROM cluster_mirroredobject WHERE cluster_id = %s"
            " UNION ALL SELECT 'pods', record FROM cluster_pod WHERE cluster_id = %s"
        )

        def mirrored():
            mirror = self.sql(rows, cluster, cluster)
            for source in WATCHED_RESOURCES.values():
                manifests = site.kube.list(
                    source.kind.name, source.at(Cluster()).namespace, **source.at(Cluster()).query
                )
                expected = list(filter(source.keeps, map(source.kind.read, manifests)))
                stored = [source.decode(record) for name, record in mirror if name == source.name]
                assert [each for each in stored if each not in expected] == [], source.name
                assert len(stored) == len(expected), source.name
            return True

        eventually(mirrored, PATIENCE)
        eventually(lambda: not self.sql("SELECT 1 FROM cluster_workitem WHERE cluster_id = %s", cluster), PATIENCE)
