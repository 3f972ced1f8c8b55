"""The record of a ConfigMap. koordui mirrors only Koordinator's two."""

from msgspec import Struct, field

from koordui.core.kinds import Kind, ManagedMetadata, Wire, Writer

SLO_CONFIG = "slo-controller-config"
SCHEDULER_CONFIG = "koord-scheduler-config"


class ConfigMap(Struct, frozen=True, omit_defaults=True):
    namespace: str
    name: str
    uid: str = ""
    data: dict[str, str] = {}
    gitops: str = ""
    writer: Writer = field(default_factory=Writer)


class _ConfigMap(Wire):
    metadata: ManagedMetadata
    data: dict[str, str] = {}


def _slim(config: _ConfigMap) -> ConfigMap:
    meta = config.metadata
    writer = meta.last_writer(lambda fields: "f:data" in fields)
    return ConfigMap(meta.namespace, meta.name, meta.uid, config.data, meta.gitops(), writer)


CONFIG_MAP = Kind("ConfigMap", "v1", "configmaps", _ConfigMap, ConfigMap, _slim)
