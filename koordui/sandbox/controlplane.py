"""A real kube-apiserver and etcd on loopback, with Koordinator's kinds and priority classes, and no controllers."""

import base64
import json
import secrets
import ssl
import urllib.request
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from koordui.sandbox import programs
from koordui.sandbox.certificates import self_signed
from koordui.sandbox.client import Client
from koordui.sandbox.processes import Child, Server, free_ports, private_folder, write_secret
from koordui.sandbox.resources import (
    CUSTOM_RESOURCES,
    KOORDINATOR_NAMESPACE,
    PRIORITY_CLASSES,
    RESOURCES,
    Manifest,
    definition,
    manifest,
)


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]


class Etcd(Server):
    """Both of its ports require a client certificate that only the folder's owner can read."""

    def __init__(self, folder: Path, port: int, peer_port: int) -> None:
        super().__init__("etcd")
        self.folder = folder
        self.url, self._peer_url = f"https://127.0.0.1:{port}", f"https://127.0.0.1:{peer_port}"
        self.certificate, self.key = self_signed(folder, "etcd")

    def spawn(self) -> Child:
        tls = {
            "cert-file": self.certificate,
            "key-file": self.key,
            "trusted-ca-file": self.certificate,
            "client-cert-auth": "true",
        }
        flags = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self._peer_url,
            "quota-backend-bytes": 8 * 2**30,
            # etcd keeps every write since its last snapshot in memory.
            "snapshot-count": 10_000,
            "heartbeat-interval": 20,
            "election-timeout": 200,
            **tls,
            **{f"peer-{name}": value for name, value in tls.items()},
        }
        return Child([programs.find("etcd"), *_flags(flags)], self.folder / "etcd.log")

    def ready(self) -> bool:
        return self._revision() > 0

    def compact(self) -> None:
        """Discard all earlier revisions."""
        # A write first, because etcd refuses to compact twice at one revision.
        self._call("put", key=base64.b64encode(b"koordui-compaction").decode())
        self._call("compaction", revision=self._revision(), physical=True)

    def delete(self, key: str) -> None:
        """Delete an object that the API server would refuse to delete. Do it while the API server is stopped."""
        self._call("deleterange", key=base64.b64encode(key.encode()).decode())

    def _revision(self) -> int:
        return int(self._call("range", key="AA==")["header"]["revision"])

    def _call(self, method: str, **body: object) -> Any:
        tls = ssl.create_default_context(cafile=self.certificate)
        tls.load_cert_chain(self.certificate, self.key)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
        with opener.open(f"{self.url}/v3/kv/{method}", json.dumps(body).encode(), timeout=30) as response:
            return json.load(response)


class ApiServer(Server):
    """It keeps its port when it is restarted. A watch from an older resource version then gets a 410."""

    # It holds no state, and an orderly shutdown waits up to a minute for open watches.
    grace = 0
    feature_flags: Mapping[str, str] = {
        "feature-gates": "MutatingAdmissionPolicy=true",
        "runtime-config": "admissionregistration.k8s.io/v1beta1=true",
    }
    """For its next start. Enforced budgets need both."""

    def __init__(self, etcd: Etcd, port: int, context: str) -> None:
        super().__init__("kube-apiserver")
        self.etcd, self.folder, self.port, self.context = etcd, etcd.folder, port, context
        self.certificate, self.key = self_signed(self.folder, "apiserver")
        self._tokens = self.folder / "tokens.csv"
        if not self._tokens.exists():
            write_secret(self._tokens, f"{secrets.token_urlsafe(32)},admin,admin,system:masters\n".encode())
        self.kubeconfig = self.write_kubeconfig("kubeconfig", self._tokens.read_text().partition(",")[0])
        self.client = Client(self.kubeconfig)

    def spawn(self) -> Child:
        signing_key = self_signed(self.folder, "service-accounts")[1]
        flags = {
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "tls-cert-file": self.certificate,
            "tls-private-key-file": self.key,
            "anonymous-auth": "false",
            "token-auth-file": self._tokens,
            "authorization-mode": "RBAC",
            "etcd-servers": self.etcd.url,
            "etcd-cafile": self.etcd.certificate,
            "etcd-certfile": self.etcd.certificate,
            "etcd-keyfile": self.etcd.key,
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": signing_key,
            "service-account-signing-key-file": signing_key,
            "service-cluster-ip-range": "10.96.0.0/16",
            "endpoint-reconciler-type": "none",
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition,RuntimeClass",
            "profiling": "false",
            **self.feature_flags,
        }
        return Child([programs.find("kube-apiserver"), *_flags(flags)], self.folder / "kube-apiserver.log")

    def ready(self) -> bool:
        return bool(self.client.request("GET", "/readyz") == "ok")

    def write_kubeconfig(self, name: str, token: str) -> Path:
        """A kubeconfig in the folder that signs in with `token`."""
        cluster = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority-data": base64.b64encode(self.certificate.read_bytes()).decode(),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": self.context,
            "clusters": [{"name": self.context, "cluster": cluster}],
            "users": [{"name": self.context, "user": {"token": token}}],
            "contexts": [{"name": self.context, "context": {"cluster": self.context, "user": self.context}}],
        }
        write_secret(self.folder / name, json.dumps(config, indent=2).encode())
        return self.folder / name


class ControlPlane:
    """Keeps its data and credentials in `folder`, across starts. As a context manager, it runs during the block.

    `kubeconfig` and `client` act as a cluster administrator.
    """

    def __init__(self, folder: Path, context: str = "demo", without: Collection[str] = ()) -> None:
        """`without` names the kinds, such as ``Device``, whose CRD is left out."""
        self.folder = private_folder(folder)
        self._kinds = [kind for kind in CUSTOM_RESOURCES if kind not in without]
        port, etcd_port, peer_port = free_ports(3)
        self.etcd = Etcd(self.folder, etcd_port, peer_port)
        self.api_server = ApiServer(self.etcd, port, context)
        self.kubeconfig, self.client = self.api_server.kubeconfig, self.api_server.client

    def start(self) -> None:
        try:
            self.etcd.start()
            self.api_server.start()
            self.client.ensure(manifest("Namespace", KOORDINATOR_NAMESPACE))
            for name, value in PRIORITY_CLASSES.items():
                self.client.ensure(manifest("PriorityClass", name, value=value))
            self.install(*self._kinds)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self.api_server.stop()
        self.etcd.stop()

    def install(self, *kinds: str) -> None:
        """Install the CRDs of these kinds, and wait until they are served."""
        for kind in kinds:
            self.client.ensure(definition(kind))
        assert self.api_server.child
        self.api_server.child.wait_until(
            lambda: all(self.client.request("GET", RESOURCES[kind].path() + "?limit=1") for kind in kinds)
        )

    def kubeconfig_for(self, account: str, rules: list[Manifest]) -> Path:
        """A kubeconfig for a new service account that has just these RBAC rules, in every namespace."""
        subject = {"kind": "ServiceAccount", "name": account, "namespace": "default"}
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": account}
        self.client.create(manifest("ServiceAccount", account, "default"))
        self.client.create(manifest("ClusterRole", account, rules=rules))
        self.client.create(manifest("ClusterRoleBinding", account, subjects=[subject], roleRef=role))
        response = self.client.request("POST", RESOURCES["ServiceAccount"].path("default", f"{account}/token"), {})
        return self.api_server.write_kubeconfig(f"{account}.kubeconfig", response["status"]["token"])

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
