"""What the readers of all the kinds share: pod templates, and how a manifest's faults are reported."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from koordui.core.digests import digest
from koordui.core.gojson import join_path
from koordui.core.kinds import ApiStruct
from koordui.core.problems import Problem
from quotas.engine.gangs import GANG_ANNOTATION, MIN_AVAILABLE, gang_in

MAX_TEMPLATES = 100
T = TypeVar("T")
Count = Annotated[int, Meta(ge=0)]
_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping",
}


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
        raise ManifestError(f"{path}{below}".lstrip("."), _in_plain_words(reason)) from None


def _in_plain_words(reason: str) -> str:
    """Rewords an error of msgspec, such as "Expected `int | null`, got `str`"."""

    def named(types: re.Match[str]) -> str:
        return " or ".join(_TYPE_NAMES.get(name, name) for name in types[1].split(" | ") if name != "null")

    reason = re.sub("`([^`]*)`", named, reason[:200]).replace(", got ", ", but this is ")
    return f"{reason.replace('Invalid enum value', 'The operator does not know the value')}."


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

    def with_item(self, key: str, item: dict[str, Any], path: str) -> "PodTemplate":
        """Appends to a list in the spec."""
        return self.with_spec(**{key: [*self.items(key, path), item]})

    def with_port(self, container_name: object, name: str, number: int, path: str) -> "PodTemplate":
        """Gives a container the port that its operator adds. On the host's network, that is a host port."""
        containers = list(self.items("containers", path))
        for index, container in enumerate(containers):
            place = f"{path}.spec.containers[{index}].ports"
            ports = convert(container.get("ports", []), list[dict[str, Any]], place)
            if container.get("name") == container_name and all(port.get("name") != name for port in ports):
                containers[index] = container | {"ports": [*ports, {"name": name, "containerPort": number}]}
        return self.with_spec(containers=containers)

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
    after_earlier: bool = False
    """This and `per_node` are as in `PodSet`."""
    single: bool = False
    """Whether the role never has more than one pod, such as a driver."""


class ControllerOutput(Struct):
    """What a controller does with a manifest, before the API server sees any pod."""

    groups: list[ReplicaGroup]
    owners: str
    """A regular expression for the `Pod.owner` of the workload's pods."""
    suspended: bool = False
    notes: list[Problem] = []
    unchecked: list[str] = []


def unread_gang(groups: list[ReplicaGroup], path: str, min_available: int | None) -> Iterator[Problem]:
    """A note for a workload that asks for a gang in a way that Koordinator does not read."""
    needed = min_available or sum(group.count for group in groups)
    if needed > 1 and not any(
        gang_in(group.template.metadata.labels, group.template.metadata.annotations) for group in groups
    ):
        message = (
            f"Koordinator does not read the kind of PodGroup that the operator makes from {path}, so it starts these "
            f"pods one by one. To start them together, annotate each pod template with {GANG_ANNOTATION} and "
            f'{MIN_AVAILABLE}: "{needed}".'
        )
        yield Problem("gang_not_read", "", path, message)
