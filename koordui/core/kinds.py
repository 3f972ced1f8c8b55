"""How a Kubernetes object becomes a record.

An `ApiStruct` names only the fields that koordui reads, so msgspec skips the rest of a response without building it.
A *record* is the small, frozen, parsed result. koordui stores records in its database, and the engines take them.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

R = TypeVar("R", bound=Struct)
Time = datetime | None


def epoch_seconds(time: Time) -> float | None:
    return time.timestamp() if time else None


class ApiStruct(Struct, rename="camel", gc=False):
    """An object, or a part of one, in the API server's own JSON shape."""


class OwnerReference(ApiStruct):
    kind: str = ""
    name: str = ""
    controller: bool = False


class StatusCondition(ApiStruct):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


_NO_CONDITION = StatusCondition()


def failed_condition(conditions: Iterable[StatusCondition], name: str) -> StatusCondition:
    """The condition of this type if it is not true, or else an empty one."""
    failed = (condition for condition in conditions if condition.type == name and condition.status != "True")
    return next(failed, _NO_CONDITION)


class Metadata(ApiStruct):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []
    creation_timestamp: Time = None
    deletion_timestamp: Time = None
    deletion_grace_period_seconds: int = 0

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    def koordinator_annotations(self) -> dict[str, str]:
        """Only Koordinator's annotations. Others can hold a whole manifest, with secrets in its environment."""
        return {key: value for key, value in self.annotations.items() if "koordinator.sh/" in key}

    def gitops(self) -> str:
        """The name of the GitOps tool that manages this object. Empty if there is none."""
        if "argocd.argoproj.io/tracking-id" in self.annotations or "argocd.argoproj.io/instance" in self.labels:
            return "Argo CD"
        if "kustomize.toolkit.fluxcd.io/name" in self.labels or "helm.toolkit.fluxcd.io/name" in self.labels:
            return "Flux"
        return ""


_HELM_RELEASE = "meta.helm.sh/release-name"


def is_helm(manager: str) -> bool:
    """Whether a field manager is named like Helm, such as ``helm4`` or ``terraform-provider-helm``."""
    return "helm" in manager.lower()


class ManagedFields(ApiStruct):
    manager: str = ""
    time: str = ""
    fields_v1: dict[str, Any] = {}


class ManagedMetadata(Metadata):
    """Metadata with ``managedFields``, for the kinds that people edit. It tells which tool wrote them."""

    managed_fields: list[ManagedFields] = []

    def gitops(self) -> str:
        tools = {"argocd-controller": "Argo CD", "kustomize-controller": "Flux", "helm-controller": "Flux"}
        managing = (tools[entry.manager] for entry in self.managed_fields if entry.manager in tools)
        return super().gitops() or next(managing, "")

    def helm_release(self) -> str:
        """Empty if Helm does not manage the object, or does so on behalf of a GitOps tool."""
        return "" if self.gitops() else self.annotations.get(_HELM_RELEASE, "")

    def helm_managers(self) -> set[str]:
        """Helm's field manager is the name of its program, so it is also recognised by its annotation."""
        return {
            entry.manager
            for entry in self.managed_fields
            if is_helm(entry.manager)
            or (
                f"f:{_HELM_RELEASE}" in entry.fields_v1.get("f:metadata", {}).get("f:annotations", {})
                # People add the annotation with kubectl, to let Helm take an object over.
                and not entry.manager.startswith("kubectl")
            )
        }

    def last_writer(self, owns: Callable[[dict[str, Any]], bool]) -> "FieldManager":
        """The field manager that wrote last, of those for whose fields `owns` returns true."""
        entries = [entry for entry in self.managed_fields if owns(entry.fields_v1)]
        time = max((entry.time for entry in entries), default="")
        # Times are whole seconds. koordui knows its own writes, so in a tie the other tool is reported.
        managers = {entry.manager for entry in entries if entry.time == time}
        first, *tied = sorted(managers - {"koordui"} or managers) or [""]
        return FieldManager(first, time, tuple(tied))


class FieldManager(Struct, frozen=True, omit_defaults=True):
    """The tool that wrote an object, and the RFC 3339 time of the write. Kubernetes does not record the person."""

    manager: str = ""
    time: str = ""
    tied: tuple[str, ...] = ()
    """Other managers that wrote in the same second."""

    def since(self, earlier: "FieldManager") -> str:
        """Which manager made the write that followed `earlier`. Empty if the times do not tell."""
        managers = {self.manager, *self.tied}
        if self.time == earlier.time and len(managers) > 1:
            managers -= {earlier.manager, *earlier.tied}
        return managers.pop() if len(managers) == 1 and self.time >= earlier.time else ""


@dataclass(frozen=True)
class Kind(Generic[R]):
    """A Kubernetes kind that koordui reads, and how to make a record of one of its objects."""

    name: str
    api_version: str
    plural: str
    api_type: type[ApiStruct]
    """It must have a ``metadata`` field."""
    record: type[R]
    to_record: Callable[[Any], R]
    """Takes an instance of `api_type`. Raises ValueError for a value that no API server would store."""

    def read(self, manifest: Mapping[str, Any]) -> R:
        """The record for a decoded manifest. Raises ValueError, or msgspec's ValidationError, which is one."""
        return self.to_record(msgspec.convert(manifest, self.api_type, strict=False))

    def path(self, namespace: str = "", name: str = "") -> str:
        """The path on the API server of the collection, or of one object."""
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}" + (f"/{name}" if name else "")
