"""The record of a ConfigMap. koordui watches only Koordinator's two."""

from msgspec import Struct, field

from koordui.core.kinds import ApiStruct, FieldManager, Kind, ManagedMetadata

SLO_CONFIG = "slo-controller-config"
SCHEDULER_CONFIG = "koord-scheduler-config"


class ConfigMap(Struct, frozen=True, omit_defaults=True):
    namespace: str
    name: str
    uid: str = ""
    data: dict[str, str] = {}
    gitops: str = ""
    writer: FieldManager = field(default_factory=FieldManager)


class _ConfigMap(ApiStruct):
    metadata: ManagedMetadata
    data: dict[str, str] = {}


def _to_record(config_map: _ConfigMap) -> ConfigMap:
    meta = config_map.metadata
    writer = meta.last_writer(lambda fields: "f:data" in fields)
    return ConfigMap(meta.namespace, meta.name, meta.uid, config_map.data, meta.gitops(), writer)


CONFIG_MAP = Kind("ConfigMap", "v1", "configmaps", _ConfigMap, ConfigMap, _to_record)
