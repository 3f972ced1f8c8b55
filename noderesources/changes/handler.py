"""How the write path reads, merges, authorizes and applies changes to node policies."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import msgspec
from django.urls import reverse
from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.handlers import Handler, Provenance
from koordui.changes.merge import Merge
from koordui.changes.operations import Document, Operation, conflict_problem
from koordui.cluster.client import ApiClient, LiveObject
from koordui.cluster.models import Cluster
from koordui.cluster.watches import SLO
from koordui.core.configmaps import CONFIG_MAP, ConfigMap
from koordui.core.problems import Invalid, Problem
from koordui.web.errors import RequestRefused
from noderesources import snapshot
from noderesources.changes import client, helm
from noderesources.changes.operations import (
    KIND,
    RULES,
    UNREAD,
    config_map_key,
    documents_in,
    format_json,
    normalize,
    parse_object,
    replace_policy,
    text_of,
)
from noderesources.engine.fields import CONFIG_KEYS


class _PolicyOperationBody(Struct, forbid_unknown_fields=True):
    kind: Literal["policy"]
    name: str
    document: dict[str, Any] | None
    revision: str | None = None


class PolicyHandler(Handler[ConfigMap]):
    kind = KIND
    source = SLO
    preview_template = "noderesources/policies/parts/preview.html"
    loan_harms = ("below_requested", "colocation_off")

    def documents(self, record: ConfigMap) -> Mapping[str, Document]:
        return documents_in(record.data, record.from_helm)

    def provenance(self, record: ConfigMap) -> Provenance:
        return Provenance(record.writer, record.gitops, record.helm)

    def records(self, cluster: Cluster, names: Collection[str]) -> Mapping[str, ConfigMap]:
        record = SLO.first(cluster)
        return dict.fromkeys(names, record) if record else {}

    def normalize(self, document: dict[str, Any]) -> object:
        return normalize(document["kind"], document["text"])

    def merge(self, operation: Operation, now: Document) -> tuple[Document, list[str]]:
        """A missing policy counts as an empty one. Rules are matched by name, or by selector if they have no name."""
        sides = (operation.before, operation.after, now)
        versions = [parse_object(text_of(operation.name, side)) for side in sides]
        if operation.name not in CONFIG_KEYS or None in versions:
            return operation.after, [""]
        merged = Merge(versions, {RULES: lambda rule: str(rule.get("name") or rule.get("nodeSelector"))})
        # If the result equals one side, keep that side's text with its formatting.
        for side, version in ((now, versions[2]), (operation.after, versions[1])):
            if merged.value == version:
                return side, merged.conflicts
        return {"kind": operation.name, "text": format_json(merged.value)}, merged.conflicts

    def restore_pinned(self, document: dict[str, Any], now: Document) -> dict[str, Any]:
        # A pin can be a merge of texts that the cluster once had. Their flaws must not keep it from being restored.
        return document | {"stored": True}

    def pinned_against_helm(self, name: str) -> bool:
        return name in CONFIG_KEYS

    def present(self, name: str, document: dict[str, Any]) -> Any:
        value = parse_object(document["text"])
        return document["text"] if value is None else value

    def manifest(self, cluster: Cluster, name: str, document: dict[str, Any]) -> dict[str, Any]:
        # The manifest has the other keys too, because applying it would otherwise remove them.
        data = snapshot.config_map_data(cluster) | {config_map_key(name): document["text"]}
        return client.config_map_manifest(cluster.policy_config_map, data)

    def url(self, cluster: str, name: str) -> str:
        return reverse("policy", args=[cluster, name]) if name in CONFIG_KEYS else reverse("policies", args=[cluster])

    def parse(self, access: Access, cluster: Cluster, requests: list[dict[str, Any]]) -> list[Operation]:
        access.require(Role.VIEWER, cluster)
        snapshot.require_read(cluster)
        stored = documents_in(snapshot.config_map_data(cluster))
        return [self._operation(request, stored, cluster) for request in requests]

    def _operation(self, body: dict[str, Any], stored: Mapping[str, Document], cluster: Cluster) -> Operation:
        try:
            request = msgspec.convert(body, _PolicyOperationBody)
        except ValueError as error:
            raise Invalid([Problem("invalid", "", "", f"A policy operation is not valid: {error}.")]) from error
        name, before = request.name, stored.get(request.name)
        if name in CONFIG_KEYS and request.document is not None:
            operation = replace_policy(name, before, format_json(request.document), cluster.config.manager)
        elif name.startswith(UNREAD) and before and request.document is None:
            operation = Operation(KIND, name, before, None)
        else:
            message = (
                f"The name must be one of {', '.join(CONFIG_KEYS)}, with a document. "
                f"To remove a key that Koordinator does not read, use the name {UNREAD}KEY with a null document."
            )
            raise Invalid([Problem("invalid", name[:100], "name", message)])
        if request.revision is not None and request.revision.strip('"') != self.revision(before):
            raise RequestRefused(409, [conflict_problem(operation)])
        return operation

    def check_write(
        self, access: Access, cluster: Cluster, operations: list[Operation], role: Role, after: Sequence[Operation] = ()
    ) -> list[Problem]:
        message = f"For node policies, you need the {role.label.lower()} role on the whole cluster {cluster.name}."
        return [] if access.has(role, cluster) else [Problem("forbidden", "", "", message)]

    def warnings(self, cluster: Cluster, operations: list[Operation]) -> Iterable[Problem]:
        written = [config_map_key(operation.name) for operation in operations]
        return helm.upgrade_warnings(cluster, SLO.first(cluster), written)

    def fetch(self, api: ApiClient, cluster: Cluster, operation: Operation) -> LiveObject[ConfigMap] | None:
        return api.get(CONFIG_MAP, cluster.policy_config_map.namespace, cluster.policy_config_map.name)

    def plan(
        self, api: ApiClient, cluster: Cluster, operations: list[Operation], mirror_current: bool
    ) -> list[Operation]:
        """Remove keys last, so that no text is lost if a move from one key to another stops halfway."""
        return sorted(operations, key=lambda operation: operation.after is None)

    def send(
        self, api: ApiClient, cluster: Cluster, step: Operation, live: LiveObject[ConfigMap] | None
    ) -> LiveObject[ConfigMap] | None:
        key, text = config_map_key(step.name), step.after["text"] if step.after else None
        stored = client.write_key(api, cluster.policy_config_map, live, key, text)
        # Argo CD can be told to ignore the fields that koordui owns, so there it keeps them.
        if stored and not stored.record.gitops:
            helm.disown(api, stored, [key])
        return stored


HANDLER = PolicyHandler()
