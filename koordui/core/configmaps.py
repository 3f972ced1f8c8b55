"""The record of a ConfigMap. koordui mirrors only Koordinator's two."""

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


def _slim(config: _ConfigMap) -> ConfigMap:
    meta = config.metadata
    writer = meta.last_writer(lambda fields: "f:data" in fields)
    return ConfigMap(meta.namespace, meta.name, meta.uid, config.data, meta.gitops(), writer)


CONFIG_MAP = Kind("ConfigMap", "v1", "configmaps", _ConfigMap, ConfigMap, _slim)
