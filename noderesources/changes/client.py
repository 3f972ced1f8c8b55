"""Writes one key of the policies' ConfigMap to the API server."""

from collections.abc import Collection, Mapping
from typing import Any, cast

from koordui.changes.merge import json_pointer
from koordui.cluster.client import FIELD_MANAGER, ApiClient, LiveObject, decode
from koordui.cluster.connection import JSON_PATCH
from koordui.core.configmaps import CONFIG_MAP, ConfigMap, ObjectName
from koordui.core.kinds import ManagedMetadata


def write_key(
    api: ApiClient, where: ObjectName, live: LiveObject[ConfigMap] | None, key: str, text: str | None
) -> LiveObject[ConfigMap] | None:
    """Set the key, or remove it if `text` is None. The request fails if the key has changed since `live` was read."""
    if live is None:
        response = api.write("POST", CONFIG_MAP.path(where.namespace), config_map_manifest(where, {key: text}))
    else:
        response = api.write("PATCH", CONFIG_MAP.path(where.namespace, where.name), _patch(live, key, text), JSON_PATCH)
    return decode(CONFIG_MAP, response)


def disown_keys(api: ApiClient, live: LiveObject[ConfigMap], keys: Collection[str]) -> None:
    """Leave these keys without an owner in managedFields. Their values do not change."""
    meta = cast(ManagedMetadata, live.metadata)
    for index, entry in enumerate(meta.managed_fields):
        owned = entry.fields_v1.get("f:data", {})
        kept = {field: value for field, value in owned.items() if field.removeprefix("f:") not in keys}
        if entry.manager == FIELD_MANAGER and kept != owned:
            path = f"/metadata/managedFields/{index}"
            # The entry keeps `data` itself, which conflicts with nothing. It then still tells when koordui last wrote.
            # It also keeps the list from becoming empty, which would make every key a conflict.
            patch = [
                {"op": "test", "path": f"{path}/manager", "value": FIELD_MANAGER},
                {"op": "test", "path": f"{path}/fieldsV1", "value": entry.fields_v1},
                {"op": "replace", "path": f"{path}/fieldsV1/f:data", "value": kept | {".": {}}},
            ]
            api.write("PATCH", CONFIG_MAP.path(meta.namespace, meta.name), patch, JSON_PATCH)


def config_map_manifest(where: ObjectName, data: Mapping[str, str | None]) -> dict[str, Any]:
    metadata = {"name": where.name, "namespace": where.namespace}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def _patch(live: LiveObject[ConfigMap], key: str, text: str | None) -> list[dict[str, Any]]:
    data, path = live.record.data, json_pointer("data", key)
    # A patch cannot test that a key is absent, so it tests that the whole ConfigMap is unchanged instead.
    expected = {path: data[key]} if key in data else {"/metadata/resourceVersion": live.metadata.resource_version}
    expected["/metadata/uid"] = live.metadata.uid
    tests = [{"op": "test", "path": where, "value": value} for where, value in expected.items()]
    if text is None:
        return [*tests, {"op": "remove", "path": path}]
    return [*tests, {"op": "add", "path": path if data else "/data", "value": text if data else {key: text}}]
