"""The record of a Namespace."""

from msgspec import Struct

from koordui.core.kinds import ApiStruct, Kind, Metadata

NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"
"""The API server gives every namespace this label."""


class Namespace(Struct, frozen=True, omit_defaults=True):
    name: str
    terminating: bool = False
    labels: dict[str, str] = {}


class _Namespace(ApiStruct):
    metadata: Metadata


def _to_record(namespace: _Namespace) -> Namespace:
    meta = namespace.metadata
    return Namespace(meta.name, meta.deletion_timestamp is not None, meta.labels)


NAMESPACE = Kind("Namespace", "v1", "namespaces", _Namespace, Namespace, _to_record)
