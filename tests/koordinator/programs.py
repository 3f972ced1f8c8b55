"""Runs koord-scheduler and koord-manager against a sandbox's API server, on loopback."""

import contextlib
import ipaddress
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import urllib3

from koordui.core.configmaps import SCHEDULER_CONFIG
from koordui.sandbox.processes import Child, Server, StartError, free_ports
from koordui.sandbox.resources import (
    CUSTOM_RESOURCES,
    KOORDINATOR_NAMESPACE,
    PRIORITY_CLASSES,
    RESOURCES,
    manifest,
)
from tests import builders
from tests.koordinator.configuration import UNREAD_KINDS, scheduler_config_map, webhook_configurations
from tests.stack import eventually

FOLDER_VARIABLE = "KOORDUI_KOORDINATOR_BIN"
_TCP_LISTEN = "0A"


def listening_addresses(pid):
    """The addresses on which a process accepts TCP connections, from Linux's /proc."""
    descriptors = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            descriptors.add(os.readlink(descriptor))
    addresses = []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == _TCP_LISTEN and f"socket:[{row[9]}]" in descriptors:
                words = re.findall(".{8}", row[1].partition(":")[0])
                addresses.append(ipaddress.ip_address(b"".join(int(w, 16).to_bytes(4, sys.byteorder) for w in words)))
    return addresses


def prepare(plane):
    """Add what the programs need to a sandbox."""
    with mock.patch.dict(CUSTOM_RESOURCES, UNREAD_KINDS), mock.patch.dict(RESOURCES, UNREAD_KINDS):
        plane.install(*UNREAD_KINDS)
    for name, value in PRIORITY_CLASSES.items():
        plane.client.ensure(manifest("PriorityClass", name, value=value))


class KoordinatorProgram(Server):
    grace = 0

    def __init__(self, name, plane, folder):
        super().__init__(name)
        self.kube, self.kubeconfig, self.folder = plane.client, plane.kubeconfig, folder

    def run(self, flags, **environment):
        command = [Path(os.environ[FOLDER_VARIABLE]) / self.name, *(f"--{name}={flags[name]}" for name in flags)]
        return Child(command, self.folder / f"{self.name}.log", env={"KUBECONFIG": str(self.kubeconfig), **environment})

    def serving(self):
        raise NotImplementedError

    def ready(self):
        addresses = listening_addresses(self.child.process.pid)
        if exposed := [str(address) for address in addresses if not address.is_loopback]:
            self.stop()
            raise StartError(f"{self.name} listens on {exposed[0]}, so it was stopped. See CONTRIBUTING.md.")
        return self.serving()


class KoordScheduler(KoordinatorProgram):
    """It takes its configuration from the cluster's ConfigMap, which is where koordui reads it too."""

    def __init__(self, plane, folder):
        super().__init__("koord-scheduler", plane, folder)

    def spawn(self):
        self.kube.ensure(scheduler_config_map())
        stored = self.kube.get("ConfigMap", SCHEDULER_CONFIG, KOORDINATOR_NAMESPACE)["data"][SCHEDULER_CONFIG]
        local = {
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": str(self.kubeconfig), "qps": 1000, "burst": 1000},
            "podMaxBackoffSeconds": 1,
            "enableProfiling": False,
        }
        file = self.folder / "scheduler.json"
        file.write_text(json.dumps(json.loads(stored) | local))
        self.port = free_ports()[0]
        flags = {
            "config": file,
            "address": "127.0.0.1",
            "port": self.port,
            "secure-port": 0,
            "authentication-skip-lookup": "true",
            "enable-network-topology-manager": "true",
        }
        return self.run(flags)

    def _get(self, path):
        try:
            return urllib3.request("GET", f"http://127.0.0.1:{self.port}{path}", retries=False, timeout=30)
        except urllib3.exceptions.HTTPError as error:
            panic = re.search(r"^(panic|fatal error): (.*\n){1,20}", self.child.log.read_text(), re.M)
            raise OSError(f"koord-scheduler does not answer: {panic[0] if panic else error}") from error

    def serving(self):
        """The plug-ins' endpoints answer once the scheduler has read the whole cluster."""
        return self._get("/apis/v1/plugins/ElasticQuota/quotas").status == 200

    def queues(self):
        """How many pods are in each of its queues: active, backoff, unschedulable and gated."""
        lines = re.findall(r'^scheduler_pending_pods\{queue="(\w+)"\} (\d+)', self._get("/metrics").data.decode(), re.M)
        return {queue: int(count) for queue, count in lines}


class KoordManager(KoordinatorProgram):
    """Serves the pod and quota webhooks while it runs, and runs the named controllers."""

    def __init__(self, plane, folder, controllers=(), takes_lease=False):
        super().__init__("koord-manager", plane, folder)
        self.controllers, self.takes_lease = controllers, takes_lease
        self.port = free_ports()[0]

    def spawn(self):
        for configuration in webhook_configurations(self.port):
            self.kube.create(configuration)
        flags = {
            "controllers": ",".join(self.controllers),
            "enable-leader-election": str(self.takes_lease).lower(),
            "enable-pprof": "false",
            "metrics-addr": 0,
            "health-probe-addr": 0,
            "rest-config-qps": 1000,
            "rest-config-burst": 1000,
        }
        certificates = str(self.folder / "webhook")
        return self.run(flags, WEBHOOK_HOST="localhost", WEBHOOK_PORT=str(self.port), WEBHOOK_CERT_DIR=certificates)

    def _try_pod(self, **fields):
        """A dry run of a pod, because the quota webhook would remember a dry run as a real write."""
        path = RESOURCES["Pod"].path("default") + "?dryRun=All"
        try:
            self.kube.request("POST", path, builders.pod("probe", **fields))
        except OSError as error:
            return str(error)
        return ""

    def _denies_invalid_pod(self):
        return "denied the request" in self._try_pod(requests={"kubernetes.io/batch-cpu": 1})

    def serving(self):
        return self._denies_invalid_pod() and not self._try_pod()

    def stop(self):
        if self.child:
            super().stop()
            for configuration in webhook_configurations(self.port):
                self.kube.delete(configuration["kind"], configuration["metadata"]["name"])
            eventually(lambda: not self._try_pod())
