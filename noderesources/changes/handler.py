"""Policies in the write path."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import msgspec
from django.urls import reverse
from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.handlers import Handler, Provenance
from koordui.changes.merge import Merge, json_pointer
from koordui.changes.operations import Document, Operation, conflict_problem
from koordui.cluster.client import ApiClient, LiveObject, decode
from koordui.cluster.connection import JSON_PATCH
from koordui.cluster.models import Cluster
from koordui.cluster.watches import SLO
from koordui.core.configmaps import CONFIG_MAP, SLO_CONFIG, ConfigMap
from koordui.core.problems import Invalid, Problem
from koordui.web.errors import RequestRefused
from noderesources import snapshot
from noderesources.changes import operations as documents
from noderesources.changes.operations import KIND, UNREAD, key_of
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.forms.document import RULES


class _Request(Struct, forbid_unknown_fields=True):
    kind: Literal["policy"]
    name: str
    document: dict[str, Any] | None
    revision: str | None = None


class PolicyHandler(Handler[ConfigMap]):
    kind = KIND
    source = SLO
    preview_template = "noderesources/policies/preview.html"
    loan_harms = ("below_requested", "colocation_off")

    def documents(self, record: ConfigMap) -> Mapping[str, Document]:
        return documents.documents_in(record.data)

    def provenance(self, record: ConfigMap) -> Provenance:
        return Provenance(record.writer, record.gitops)

    def records(self, cluster: Cluster, names: Collection[str]) -> Mapping[str, ConfigMap]:
        record = SLO.first(cluster)
        return dict.fromkeys(names, record) if record else {}

    def normalize(self, document: dict[str, Any]) -> object:
        return documents.meaning(document["kind"], document["text"])

    def merge(self, operation: Operation, now: Document) -> tuple[Document, list[str]]:
        """A policy that is not stored is an empty one. Rules go by their name or, without one, by their selector."""
        sides = (operation.before, operation.after, now)
        versions = [documents.parse_object(documents.text_of(operation.name, side)) for side in sides]
        if operation.name not in CONFIG_KEYS or None in versions:
            return operation.after, [""]
        merged = Merge(versions, {RULES: lambda rule: str(rule.get("name") or rule.get("nodeSelector"))})
        # A text that says the same is kept as it was written.
        for side, version in ((now, versions[2]), (operation.after, versions[1])):
            if merged.value == version:
                return side, merged.conflicts
        return {"kind": operation.name, "text": documents.pretty(merged.value)}, merged.conflicts

    def present(self, name: str, document: dict[str, Any]) -> Any:
        value = documents.parse_object(document["text"])
        return document["text"] if value is None else value

    def manifest(self, cluster: Cluster, name: str, document: dict[str, Any]) -> dict[str, Any]:
        # With the other keys too, or applying it would drop them.
        return _config_map(snapshot.config_map_data(cluster) | {key_of(name): document["text"]})

    def url(self, cluster: str, name: str) -> str:
        return reverse("policy", args=[cluster, name]) if name in CONFIG_KEYS else reverse("policies", args=[cluster])

    def parse(self, access: Access, cluster: Cluster, requests: list[dict[str, Any]]) -> list[Operation]:
        access.require(Role.VIEWER, cluster)
        stored = documents.documents_in(snapshot.config_map_data(cluster))
        return [self._operation(request, stored) for request in requests]

    def _operation(self, body: dict[str, Any], stored: Mapping[str, Document]) -> Operation:
        try:
            request = msgspec.convert(body, _Request)
        except ValueError as error:
            raise Invalid([Problem("invalid", "", "", f"A policy operation is not valid: {error}.")]) from error
        name, before = request.name, stored.get(request.name)
        if name in CONFIG_KEYS and request.document is not None:
            operation = documents.replace_policy(name, before, documents.pretty(request.document))
        elif name.startswith(UNREAD) and before and request.document is None:
            operation = Operation(KIND, name, before, None)
        else:
            message = (
                f"Give a document to one of {', '.join(CONFIG_KEYS)}, or null to {UNREAD}KEY to remove an unread key."
            )
            raise Invalid([Problem("invalid", name[:100], "name", message)])
        if request.revision is not None and request.revision.strip('"') != self.revision(before):
            raise RequestRefused(409, [conflict_problem(operation)])
        return operation

    def check_write(
        self, access: Access, cluster: Cluster, operations: list[Operation], role: Role, after: Sequence[Operation] = ()
    ) -> list[Problem]:
        message = f"Node policies need the {role.label.lower()} role on all of cluster {cluster.name}."
        return [] if access.has(role, cluster) else [Problem("forbidden", "", "", message)]

    def fetch(self, api: ApiClient, cluster: Cluster, operation: Operation) -> LiveObject[ConfigMap] | None:
        return api.get(CONFIG_MAP, SLO.namespace, SLO_CONFIG)

    def plan(
        self, api: ApiClient, cluster: Cluster, operations: list[Operation], mirror_current: bool
    ) -> list[Operation]:
        """Removals go last, so that a move that stops half way loses no text."""
        return sorted(operations, key=lambda operation: operation.after is None)

    def send(self, api: ApiClient, step: Operation, live: LiveObject[ConfigMap] | None) -> LiveObject[ConfigMap] | None:
        key, text = key_of(step.name), step.after["text"] if step.after else None
        if live is None:
            answer = api.write("POST", SLO.path, _config_map({key: text}))
        else:
            answer = api.write("PATCH", f"{SLO.path}/{SLO_CONFIG}", _patch(live, key, text), JSON_PATCH)
        return decode(CONFIG_MAP, answer)


def _config_map(data: Mapping[str, str | None]) -> dict[str, Any]:
    metadata = {"name": SLO_CONFIG, "namespace": SLO.namespace}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def _patch(live: LiveObject[ConfigMap], key: str, text: str | None) -> list[dict[str, Any]]:
    data, path = live.record.data, json_pointer("data", key)
    # A patch cannot test that a key is absent, so then nothing at all may have changed.
    expected = {path: data[key]} if key in data else {"/metadata/resourceVersion": live.metadata.resource_version}
    expected["/metadata/uid"] = live.metadata.uid
    tests = [{"op": "test", "path": where, "value": value} for where, value in expected.items()]
    if text is None:
        return [*tests, {"op": "remove", "path": path}]
    return [*tests, {"op": "add", "path": path if data else "/data", "value": text if data else {key: text}}]


HANDLER = PolicyHandler()
