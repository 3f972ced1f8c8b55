"""The record of a ConfigMap. koordui watches only Koordinator's two."""

from datetime import datetime

from msgspec import Struct, field
from msgspec.structs import replace

from koordui.core.kinds import ApiStruct, FieldManager, Kind, ManagedMetadata

KOORDINATOR_NAMESPACE = "koordinator-system"
SLO_CONFIG = "slo-controller-config"
SCHEDULER_CONFIG = "koord-scheduler-config"
"""These are the chart's names. Each cluster's own are in its `Locations`."""


class ObjectName(Struct, frozen=True):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class ConfigMap(Struct, frozen=True, omit_defaults=True):
    namespace: str
    name: str
    uid: str = ""
    data: dict[str, str] = {}
    gitops: str = ""
    writer: FieldManager = field(default_factory=FieldManager)
    labels: dict[str, str] = {}
    helm: str = ""
    """The Helm release that it belongs to. The next two fields are empty if there is none."""
    owners: dict[str, tuple[str, ...]] = {}
    """The field managers of each key that has any."""
    from_helm: tuple[str, ...] = ()
    """The keys that have the value which Helm gave them."""

    @property
    def written(self) -> float | None:
        """When its data was last written, in seconds since the epoch, if it says so."""
        return datetime.fromisoformat(self.writer.time).timestamp() if self.writer.time else None


class _ConfigMap(ApiStruct):
    metadata: ManagedMetadata
    data: dict[str, str] = {}


def _to_record(config_map: _ConfigMap) -> ConfigMap:
    meta = config_map.metadata
    writer = meta.last_writer(lambda fields: "f:data" in fields)
    record = ConfigMap(meta.namespace, meta.name, meta.uid, config_map.data, meta.gitops(), writer, meta.labels)
    if not (release := meta.helm_release()):
        return record
    owners = {key: managers for key in sorted(config_map.data) if (managers := _owners_of(meta, key))}
    from_helm = tuple(key for key, managers in owners.items() if meta.helm_managers().intersection(managers))
    return replace(record, helm=release, owners=owners, from_helm=from_helm)


def _owners_of(meta: ManagedMetadata, key: str) -> tuple[str, ...]:
    return tuple(entry.manager for entry in meta.managed_fields if f"f:{key}" in entry.fields_v1.get("f:data", {}))


CONFIG_MAP = Kind("ConfigMap", "v1", "configmaps", _ConfigMap, ConfigMap, _to_record)
