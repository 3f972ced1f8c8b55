"""What the readers of all the kinds share: pod templates, and how a manifest's faults are reported."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from koordui.core.digests import digest
from koordui.core.gojson import join_path
from koordui.core.kinds import ApiStruct
from koordui.core.problems import Problem
from quotas.engine.gangs import PodGroup

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0)]


class ManifestError(ValueError):
    """A fault in a workload's manifest. The message is a sentence without the path."""

    def __init__(self, path: str, message: str) -> None:
        super().__init__(message)
        self.path = path


def convert(value: object, into: type[T], path: str) -> T:
    """Reads the part of a manifest that is at `path`. Raises ManifestError."""
    try:
        return msgspec.convert(value, into, strict=False)
    except msgspec.ValidationError as error:
        reason, _, below = str(error).partition(" - at `")
        below = below.rpartition("$")[2].rstrip("`")
        raise ManifestError(f"{path}{below}".lstrip("."), f"{reason.replace('`', '')}.") from None


class TemplateMetadata(ApiStruct):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodTemplate(ApiStruct):
    metadata: TemplateMetadata = field(default_factory=TemplateMetadata)
    spec: dict[str, Any] = {}

    def with_labels(self, labels: Mapping[str, str]) -> "PodTemplate":
        return replace(self, metadata=replace(self.metadata, labels={**self.metadata.labels, **labels}))

    def with_annotations(self, annotations: Mapping[str, str]) -> "PodTemplate":
        return replace(self, metadata=replace(self.metadata, annotations={**self.metadata.annotations, **annotations}))

    def with_spec(self, **fields: object) -> "PodTemplate":
        """Sets the fields that have a value."""
        return replace(self, spec=self.spec | {key: value for key, value in fields.items() if value})

    def with_defaults(self, **fields: object) -> "PodTemplate":
        """Sets the fields that the template leaves empty."""
        return self.with_spec(**{key: value for key, value in fields.items() if not self.spec.get(key)})

    def items(self, key: str, path: str) -> list[dict[str, Any]]:
        """A list of objects in the spec, such as the containers. Raises ManifestError."""
        return convert(self.spec.get(key, []), list[dict[str, Any]], join_path(path, f"spec.{key}"))


class WorkloadManifest(Struct, frozen=True):
    api_version: str
    kind: str
    namespace: str
    name: str
    metadata: TemplateMetadata
    spec: dict[str, Any]

    @property
    def owner(self) -> str:
        """As in `Pod.owner`."""
        return f"{self.kind}/{self.name}"

    @property
    def hash(self) -> str:
        """Stands in for a uid or a template's hash, which only the cluster can choose."""
        return digest([self.kind, self.namespace, self.name])[:10]


class ReplicaGroup(Struct, frozen=True):
    """The pods that a controller makes from one template."""

    name: str
    template: PodTemplate
    count: int
    path: str
    """Where the template is in the manifest."""
    owner: str
    per_node: bool = False


class ControllerOutput(Struct):
    """What a controller does with a manifest, before the API server sees any pod."""

    groups: list[ReplicaGroup]
    owners: str
    """A regular expression for the `Pod.owner` of the workload's pods."""
    suspended: bool = False
    notes: list[Problem] = []
    unchecked: list[str] = []
    pod_groups: list[PodGroup] = []
