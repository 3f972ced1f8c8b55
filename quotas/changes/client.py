"""The API server requests that read and write quotas.

None is ever sent as a dry run, because Koordinator's webhook remembers every request that it accepts as a real write.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw, Struct

from koordui.changes.merge import json_pointer
from koordui.cluster.client import ApiClient, LiveObject, decode, metadata
from koordui.cluster.connection import JSON_PATCH, ApiError
from quotas.engine.manifests import quota_manifest
from quotas.engine.records import ELASTIC_QUOTA, OWNED_ANNOTATIONS, OWNED_LABELS, Quota, Spec

_ABSENT = Raw(b"null")
"""A JSON Patch ``test`` against null passes if the key does not exist."""


class _RawMetadata(Struct):
    labels: dict[str, Raw] = {}
    annotations: dict[str, Raw] = {}


class _RawQuota(Struct):
    """An object as the server wrote it. A ``test`` compares bytes, so each value must keep its original escaping."""

    metadata: _RawMetadata
    spec: Raw = _ABSENT


class LiveQuota(LiveObject[Quota]):
    raw: _RawQuota


def _decoded(response: bytes | Raw) -> LiveQuota:
    live = decode(ELASTIC_QUOTA, response)
    return LiveQuota(live.metadata, live.record, msgspec.json.decode(response, type=_RawQuota))


def read(api: ApiClient, namespace: str, name: str) -> LiveQuota | None:
    try:
        return _decoded(api.read(ELASTIC_QUOTA.path(namespace, name)))
    except ApiError as error:
        if error.status == 404:
            return None
        raise


def read_among_all(api: ApiClient, namespace: str, names: Container[str]) -> dict[str, LiveQuota]:
    """Lists the namespace, and returns those of the named quotas that exist."""
    items = (item for page in api.pages(ELASTIC_QUOTA.path(namespace)) for item in page.items)
    return {name: _decoded(item) for item in items if (name := metadata(item).name) in names}


def list_all(api: ApiClient) -> list[Quota]:
    return [decode(ELASTIC_QUOTA, item).record for page in api.pages(ELASTIC_QUOTA.path()) for item in page.items]


def create(api: ApiClient, name: str, spec: Spec) -> LiveQuota:
    return _decoded(api.write("POST", ELASTIC_QUOTA.path(spec.namespace), quota_manifest(name, spec)))


def update(api: ApiClient, live: LiveQuota, spec: Spec) -> LiveQuota:
    """Sends a JSON Patch. It also removes any of Koordinator's status annotations that do not parse."""
    quota, meta = live.record, live.raw.metadata
    old, broken = quota.spec, dict.fromkeys(quota.observed.malformed, "")
    patch = [
        {"op": "test", "path": "/metadata/uid", "value": live.metadata.uid},
        {"op": "test", "path": "/spec", "value": live.raw.spec},
        *_tests("labels", meta.labels, {*OWNED_LABELS, *old.labels, *spec.labels}),
        *_tests("annotations", meta.annotations, {*OWNED_ANNOTATIONS, *broken, *old.annotations, *spec.annotations}),
        *_edits("labels", meta.labels, old.labels, spec.labels),
        *_edits("annotations", meta.annotations, old.annotations | broken, spec.annotations),
    ]
    if sides := {side: getattr(spec, side) for side in ("min", "max") if getattr(spec, side) != getattr(old, side)}:
        merged = (msgspec.json.decode(live.raw.spec) or {}) | sides
        kept = {key: value for key, value in merged.items() if value or key not in sides}
        patch.append({"op": "add", "path": "/spec", "value": kept})
    return _decoded(api.write("PATCH", ELASTIC_QUOTA.path(old.namespace, quota.name), patch, JSON_PATCH))


def _tests(section: str, stored: Mapping[str, Raw], keys: set[str]) -> list[dict[str, Any]]:
    """Absent keys are tested too, so that the patch fails if someone has added one in the meantime."""
    if not stored:
        return [{"op": "test", "path": json_pointer("metadata", section), "value": _ABSENT}]
    return [
        {"op": "test", "path": json_pointer("metadata", section, key), "value": stored.get(key, _ABSENT)}
        for key in sorted(keys)
    ]


def _edits(
    section: str, stored: Mapping[str, Raw], old: Mapping[str, str], new: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    if new and not stored:
        yield {"op": "add", "path": json_pointer("metadata", section), "value": {}}
    for key in sorted(old.keys() - new.keys()):
        yield {"op": "remove", "path": json_pointer("metadata", section, key)}
    for key, value in new.items():
        if old.get(key) != value:
            yield {"op": "add", "path": json_pointer("metadata", section, key), "value": value}


def delete(api: ApiClient, live: LiveQuota) -> None:
    """A deletion can test only the UID and the resourceVersion. If only the status has changed, it is sent again."""
    quota, same_object = live.record, {"uid": live.metadata.uid}
    path = ELASTIC_QUOTA.path(quota.namespace, quota.name)
    try:
        api.write("DELETE", path, {"preconditions": same_object | {"resourceVersion": live.metadata.resource_version}})
    except ApiError as error:
        again = read(api, quota.namespace, quota.name) if error.status == 409 else None
        if again is None or again.record.spec != quota.spec:
            raise
        api.write("DELETE", path, {"preconditions": same_object})
