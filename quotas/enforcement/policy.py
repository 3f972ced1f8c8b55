"""Reads, writes and deletes the policy and its binding."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import Struct

from koordui.cluster.client import ApiClient
from koordui.cluster.connection import JSON_PATCH, ApiError
from koordui.cluster.permissions import Permission, is_allowed, permission_lines, served_resources
from koordui.core.digests import digest
from koordui.core.kinds import Metadata
from quotas.enforcement.manifests import BINDING_SPEC, Json
from quotas.engine.enforcement import POLICY_NAME

GROUP = "admissionregistration.k8s.io"
_VERSIONS = ("v1", "v1beta1")
_APPLY_PATCH = "application/apply-patch+yaml"
NO_API = (
    "The cluster does not serve the MutatingAdmissionPolicy API. On Kubernetes 1.34, start the API server "
    f"with --feature-gates=MutatingAdmissionPolicy=true and --runtime-config={GROUP}/v1beta1=true."
)

_IGNORED = (
    "The API server would store the policy and ignore it. Start it with --feature-gates=MutatingAdmissionPolicy=true."
)
_FEATURE_OFF = rb'^kubernetes_feature_enabled\{name="MutatingAdmissionPolicy".*\} 0$'


class _Kind(NamedTuple):
    name: str
    plural: str


POLICY = _Kind("MutatingAdmissionPolicy", "mutatingadmissionpolicies")
BINDING = _Kind("MutatingAdmissionPolicyBinding", "mutatingadmissionpolicybindings")
KINDS = POLICY, BINDING
PERMISSIONS = [
    *(
        Permission(verb, GROUP, kind.plural, name=POLICY_NAME)
        for kind in KINDS
        for verb in ("get", "create", "patch", "delete")
    ),
    Permission("patch", "", "pods"),
]

READ_METRICS = Permission("get", "", "/metrics")
"""koordui works without it, but then cannot tell that the feature gate is off."""

_stored_as: dict[str, str] = {}
"""Digests of the specs to which an API server has added defaults, as sent and as stored. Neither is an edit."""


class StoredObject(Struct):
    metadata: Metadata
    spec: Json = {}


def served_version(read: Callable[[str], bytes]) -> str:
    """The newest version in which the cluster serves the policy. Empty if there is none."""
    return next((version for version in _VERSIONS if POLICY.plural in served_resources(read, f"{GROUP}/{version}")), "")


def api_problem(read: Callable[[str], bytes]) -> str:
    """Why the cluster cannot apply the policy, or empty."""
    if not (version := served_version(read)):
        return NO_API
    # With only --runtime-config, the API server stores policies and ignores them. Nothing but its metrics tells.
    with suppress(ApiError):
        if version != "v1" and re.search(_FEATURE_OFF, read(READ_METRICS.resource), re.MULTILINE):
            return _IGNORED
    return ""


def missing_permissions(api: ApiClient) -> str:
    """A message that names them, or empty."""
    missing = [permission for permission in PERMISSIONS if not is_allowed(partial(api.write, "POST"), permission)]
    if not missing:
        return ""
    needs = "; ".join(permission_lines(missing))
    return f"koordui lacks these permissions: {needs}. Grant them, or set enforceBudgets=true in the Helm chart."


def _path(kind: _Kind, version: str) -> str:
    return f"/apis/{GROUP}/{version}/{kind.plural}/{POLICY_NAME}"


def read_objects(read: Callable[[str], bytes], version: str) -> dict[_Kind, StoredObject]:
    """Those of the policy and its binding that exist."""
    found = {}
    for kind in KINDS:
        try:
            found[kind] = msgspec.json.decode(read(_path(kind, version)), type=StoredObject)
        except ApiError as error:
            if error.status != 404:
                raise
    return found


class PolicyClient:
    """It reads both objects when it is made."""

    def __init__(self, api: ApiClient, version: str) -> None:
        self._api, self._version = api, version
        self.stored = read_objects(api.read, version)

    @property
    def complete(self) -> bool:
        return len(self.stored) == len(KINDS)

    def differing(self, spec: Json) -> dict[_Kind, Json]:
        """The specs to write, so that the cluster has the policy with this spec, and its binding."""
        wanted: dict[_Kind, Json] = {POLICY: spec, BINDING: BINDING_SPEC}
        return {kind: own for kind, own in wanted.items() if not self._has(kind, own)}

    def _has(self, kind: _Kind, spec: Json) -> bool:
        found = self.stored.get(kind)
        return bool(found and (found.spec == spec or _stored_as.get(digest(spec)) == digest(found.spec)))

    def write(self, kind: _Kind, spec: Json) -> bool:
        """Returns whether that changed anything."""
        if before := self.stored.get(kind):
            # An apply would keep the fields that someone else has added.
            patch = [{"op": "replace", "path": "/spec", "value": spec}]
            document = self._api.write("PATCH", _path(kind, self._version), patch, JSON_PATCH)
        else:
            # Unlike a POST, an apply has the name in its path, so RBAC can limit `create` to that name.
            metadata = {"name": POLICY_NAME, "labels": {"app.kubernetes.io/managed-by": "koordui"}}
            manifest = {"apiVersion": f"{GROUP}/{self._version}", "kind": kind.name, "metadata": metadata, "spec": spec}
            document = self._api.write("PATCH", _path(kind, self._version), manifest, _APPLY_PATCH)
        after = self.stored[kind] = msgspec.json.decode(document, type=StoredObject)
        if after.spec != spec:
            _stored_as[digest(spec)] = digest(after.spec)
        return before is None or before.spec != after.spec

    def delete(self) -> None:
        for kind, found in reversed(self.stored.items()):
            self._api.write("DELETE", _path(kind, self._version), {"preconditions": {"uid": found.metadata.uid}})
        self.stored = {}
