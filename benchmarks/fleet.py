"""Times one koordui that serves several busy clusters, on PostgreSQL and with two of each worker."""

import argparse
import contextlib
import itertools
import os
import random
import secrets
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import psutil
import psycopg

from benchmarks import cluster, report
from benchmarks.cluster import NAME, BenchmarkCluster
from benchmarks.console import KOORDUI, RunningKoordui, until
from benchmarks.quotas import SHAPES, new_quotas
from koordui.core.quantity import UNIT, format_quantity, parse_quantity
from koordui.core.yaml_documents import dump_yaml
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.demo.size import Size
from koordui.sandbox.demo.teams import Team
from koordui.sandbox.postgres import Postgres
from koordui.sandbox.processes import Child, stop
from koordui.sandbox.redis import Redis
from quotas.engine.manifests import quota_manifest

REPLICAS = {"web": 1, "beat": 1, "watcher": 2, "compute": 2, "apply": 2, "control": 2}
RESERVED_BYTES = 4e9
"""No further control plane is started once only this much memory is left for koordui and PostgreSQL."""
WARM_SECONDS = 30
WARM_ROUNDS = 2
EDITS = 30
MOST_IMPORTS = 4
LONGEST_EDIT_PAUSE_SECONDS = 0.2
"""Pauses are random, so that edits do not fall into step with the watcher's ticks."""
EDIT_TARGET_SECONDS = 1
MEMORY_TARGET_MB = 60

Clusters = dict[str, BenchmarkCluster]


def _api(name: str) -> str:
    return f"/api/v1/clusters/{name}"


@contextlib.contextmanager
def _copies(filled: Path, size: Size, count: int) -> Iterator[Clusters]:
    """Runs copies of a filled control plane, as many of `count` as fit into memory."""
    with contextlib.ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="fleet-", dir=filled.parent)))
        clusters = Clusters()
        for name in [NAME, *(f"{NAME}-{number}" for number in range(2, count + 1))]:
            if len(clusters) >= 2 and psutil.virtual_memory().available < RESERVED_BYTES:
                print(f"This machine's memory holds only {len(clusters)} of the {count} control planes.")
                break
            plane = ControlPlane(shutil.copytree(filled, folder / name), context=name)
            # The API server creates this namespace again, and its new UID makes the copy another cluster.
            with plane.etcd:
                plane.etcd.delete("/registry/namespaces/kube-system")
            clusters[name] = BenchmarkCluster(exits.enter_context(plane), size)
            clusters[name].refresh_metrics()
        yield clusters


class Fleet(RunningKoordui):
    """The processes of `koordui run`, as a service manager would start them."""

    def __init__(self, clusters: Clusters, folder: Path, postgres: Postgres, redis: Redis) -> None:
        environment = {
            "DATABASE_URL": postgres.url,
            "REDIS_URL": redis.url,
            "KOORDUI_SECRET_KEY": secrets.token_urlsafe(50),
            "KOORDUI_LOG_LEVEL": "WARNING",
            "KUBECONFIG": os.pathsep.join(str(member.plane.kubeconfig) for member in clusters.values()),
            "KOORDUI_CONTEXTS": ",".join(clusters),
        }
        super().__init__(clusters[NAME], folder, environment)
        self.clusters, self._postgres, self._redis = clusters, postgres, redis
        self._children: list[Child] = []

    def start(self, **environment: str) -> float:
        started, environment = time.time(), self.environment | environment
        migrate = [*KOORDUI, "migrate", "--data-dir", self.folder]
        subprocess.run(migrate, env=environment, check=True, stdout=subprocess.DEVNULL)
        for process, replicas in REPLICAS.items():
            for replica in range(replicas):
                folder = self.folder / f"{process}-{replica}"
                command = [*KOORDUI, "run", process, "--data-dir", folder, "--listen", self.url.removeprefix("http://")]
                self._children.append(Child(command, folder.with_suffix(".log"), process, env=environment))
        self._children[0].wait_until(self._serves)
        self._headers = self._sign_in("admin", self.password)
        for name in self.clusters:
            until(partial(self.is_current, name), 0.25)
        return time.time() - started

    def stop(self) -> None:
        stop(self._children, grace=30)
        for log in filter(None, (child.log for child in self._children)):
            if errors := [line for line in log.read_text().splitlines() if '"level":"ERROR"' in line]:
                print(f"{log.stem} logged {len(errors)} errors. The first is: {errors[0]}")

    def write(self, method: str, path: str, body: bytes, content_type: str) -> None:
        """Unlike `request`, it accepts the status 202, since the caller goes on to wait for the result."""
        headers = self._headers | {"Content-Type": content_type}
        response = self._pool.urlopen(method, f"{path}?confirm=true", body, headers)
        if response.status not in (200, 202):
            raise RuntimeError(f"{method} {path}: {response.status} {response.data[:500]!r}")

    def is_current(self, name: str) -> bool:
        state = self.json("GET", f"{_api(name)}/")
        return bool(state["synced"] and state["fresh"])

    def processes(self) -> list[psutil.Process]:
        return [process for _, process in self._named_processes()]

    def _named_processes(self) -> Iterator[tuple[str, psutil.Process]]:
        for child in filter(None, [*self._children, self._redis.child]):
            main = psutil.Process(child.process.pid)
            yield from ((child.name, process) for process in (main, *main.children(recursive=True)))

    def sum_by_name(self, measure: Callable[[psutil.Process], float]) -> dict[str, float]:
        sums: dict[str, float] = {}
        for name, process in self._named_processes():
            sums[name] = sums.get(name, 0) + measure(process)
        return sums

    def connections(self) -> int:
        with psycopg.connect(self._postgres.url) as connection:
            others = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend'"
            return connection.execute(f"{others} AND pid != pg_backend_pid()").rowcount


@contextlib.contextmanager
def _serving(clusters: Clusters) -> Iterator[Fleet]:
    with (
        tempfile.TemporaryDirectory(prefix="koordui-fleet-") as folder,
        Postgres() as postgres,
        Redis(Path(folder)) as redis,
    ):
        with psycopg.connect(postgres.url, autocommit=True) as connection:
            connection.execute("ALTER SYSTEM SET max_connections = 500")
        postgres.start()
        fleet = Fleet(clusters, Path(folder), postgres, redis)
        try:
            report.duration("From `koordui migrate` until every cluster is synced", fleet.start())
            yield fleet
        finally:
            fleet.stop()


class _Editor:
    """Each edit raises the cpu max of another quota, and takes until REST shows the row that was computed from it."""

    def __init__(self, fleet: Fleet, name: str) -> None:
        self._fleet, self._name, self._cluster = fleet, name, fleet.clusters[name]
        self._teams = itertools.cycle(team for team in reversed(self._cluster.layout.teams) if not team.is_parent)
        self.seconds: dict[str, list[float]] = {"through REST": [], "on the API server": []}

    def edit_both_ways(self) -> None:
        for times, write in zip(self.seconds.values(), (self._through_rest, self._on_api_server), strict=True):
            time.sleep(random.uniform(0, LONGEST_EDIT_PAUSE_SECONDS))
            times.append(self._time(write, next(self._teams)))

    def _time(self, write: Callable[[Team, object], None], team: Team) -> float:
        wanted, started = self._shown_max(team) + UNIT, time.perf_counter()
        write(team, {"max": {"cpu": format_quantity(wanted)}})
        until(lambda: self._shown_max(team) == wanted, 0.03, timeout=60)
        return time.perf_counter() - started

    def _through_rest(self, team: Team, spec: object) -> None:
        self._fleet.write("PATCH", self._path(team), msgspec.json.encode(spec), "application/json")

    def _on_api_server(self, team: Team, spec: object) -> None:
        self._cluster.client.patch("ElasticQuota", team.name, {"spec": spec}, team.namespace)

    def _path(self, team: Team) -> str:
        return f"{_api(self._name)}/quotas/{team.name}/"

    def _shown_max(self, team: Team) -> int:
        return parse_quantity(self._fleet.json("GET", self._path(team))["max"]["cpu"])

    def report(self) -> None:
        for way, times in self.seconds.items():
            report.spread(f"An edit {way} until it shows ({len(times)} of them)", times, EDIT_TARGET_SECONDS)


@contextlib.contextmanager
def _churning(fleet: Fleet, args: argparse.Namespace) -> Iterator[None]:
    """Puts the load on every cluster. It ends by saying how busy that made them, and koordui."""
    with contextlib.ExitStack() as exits:
        members = fleet.clusters.values()
        loads = {"Pods changed": [exits.enter_context(member.churning(args.churn)) for member in members]}
        if args.metrics:
            loads["NodeMetrics reported"] = [exits.enter_context(member.reporting()) for member in members]
        started, cpu_before = time.monotonic(), fleet.cpu()
        psutil.cpu_percent()
        yield
        for work, of_each in loads.items():
            rates = [load.achieved for load in of_each]
            report.line(f"{work} in each cluster", statistics.mean(rates), "/s", note=f"at least {min(rates):.1f}")
        share = (fleet.cpu() - cpu_before) / (time.monotonic() - started)
        report.line("koordui's CPU, as a share of one core", share * 100, "%")
        report.line("The machine's CPU, as a share of all its cores", psutil.cpu_percent(), "%")


def _memory_in_use(fleet: Fleet, args: argparse.Namespace) -> dict[str, float]:
    """MB by process. Every cluster is edited first, so that each process holds what it keeps of a cluster."""
    with _churning(fleet, args):
        editors, deadline = [_Editor(fleet, name) for name in fleet.clusters], time.monotonic() + WARM_SECONDS
        for editor in editors * WARM_ROUNDS:
            editor.edit_both_ways()
        times = [seconds for editor in editors for way in editor.seconds.values() for seconds in way]
        report.spread(f"An edit until it shows, with no import ({len(times)} of them)", times)
        time.sleep(max(0, deadline - time.monotonic()))
        sizes = fleet.sum_by_name(lambda process: process.memory_full_info().pss / 1e6)
    report.line("Connections to PostgreSQL", fleet.connections(), "")
    report.line("PSS of all processes except PostgreSQL", sum(sizes.values()), "MB", note=_listed(sizes))
    return sizes


def _listed(sizes: dict[str, float]) -> str:
    return ", ".join(f"{name} {size:.0f}" for name, size in sizes.items() if size >= 1)


def _edit_during_imports(fleet: Fleet, count: int) -> None:
    """One import after another, each into another cluster, until there are enough edits for a percentile."""
    editor, edits, durations = _Editor(fleet, NAME), 0, []
    others = itertools.cycle(name for name in fleet.clusters if name != NAME)
    with ThreadPoolExecutor(1) as importer:
        while edits < EDITS and len(durations) < MOST_IMPORTS:
            specs = new_quotas(f"imported-{len(durations)}", count, SHAPES["departments of 49 teams"])
            manifests = dump_yaml([quota_manifest(name, spec) for name, spec in specs.items()]).encode()
            running = importer.submit(report.timed, partial(_import, fleet, next(others), manifests, count))
            while not edits or not running.done():
                editor.edit_both_ways()
                edits += 1
            durations.append(running.result())
    editor.report()
    report.duration(f"An import, until REST lists its quotas ({len(durations)} of them)", statistics.median(durations))


def _import(fleet: Fleet, name: str, manifests: bytes, count: int) -> None:
    def listed() -> int:
        return int(fleet.json("GET", f"{_api(name)}/quotas/?limit=1")["count"])

    expected = listed() + count
    fleet.write("POST", f"{_api(name)}/import/", manifests, "application/yaml")
    until(lambda: listed() == expected, 0.5, timeout=300)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.fleet", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=10, help="the number of clusters (default: %(default)s)")
    add("--size", choices=cluster.SIZES, default="M", help="the size of each (default: %(default)s)")
    add("--churn", type=float, default=2, help="how many pods change each second in each (default: %(default)s)")
    add("--metrics", action="store_true", help="also change every NodeMetric once a minute, as the koordlets do")
    add("--imported", type=int, default=2000, help="the number of quotas in an import (default: %(default)s)")
    add("--clusters", type=Path, default=cluster.FOLDER, metavar="DIR", help="where filled clusters are kept")
    args = parser.parse_args()
    if args.count < 2 or args.churn <= 0 or args.imported < 1:
        parser.error("--count must be at least 2, and --churn and --imported must be positive.")
    return args


def main() -> None:
    args = _arguments()
    size, filled = Size(*cluster.SIZES[args.size], written_back=True), args.clusters / f"{args.size}-deep-1"
    cluster.fill_once(filled, size)
    with _copies(filled, size, args.count) as clusters:
        print(f"{len(clusters)} clusters, each of {size.nodes:,} nodes, {size.pods:,} pods and {size.quotas:,} quotas")
        print("On PostgreSQL, with these replicas:", _listed(dict(REPLICAS)))
        report.heading("One cluster")
        with _serving({NAME: clusters[NAME]}) as fleet:
            alone = _memory_in_use(fleet, args)
        report.heading("All clusters")
        with _serving(clusters) as fleet:
            together = _memory_in_use(fleet, args)
            added = {name: (together[name] - alone[name]) / (len(clusters) - 1) for name in together}
            report.line("Memory for each further cluster", sum(added.values()), "MB", MEMORY_TARGET_MB, _listed(added))
            report.heading(f"Edits in one cluster, while another imports {args.imported:,} quotas")
            with _churning(fleet, args):
                _edit_during_imports(fleet, args.imported)
                behind = sum(not fleet.is_current(name) for name in clusters)
                report.line("Clusters whose numbers are out of date at the end", behind, "")


if __name__ == "__main__":
    main()
