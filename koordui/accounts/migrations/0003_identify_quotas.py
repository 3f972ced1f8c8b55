"""Each name that 0.1.0 knew becomes the key of one quota, so its stored grants, scopes and usage mean what they did."""

import json
from typing import Any

from django.db import migrations
from django.db.models import F
from django.utils import timezone

ROOT = "koordinator-root-quota"


def identify(apps: Any, schema_editor: Any) -> None:
    identity_model, grants = apps.get_model("accounts.QuotaIdentity"), apps.get_model("accounts.Grant").objects
    grants.update(quota_key=F("quota"), within_key=F("within"))
    for cluster in apps.get_model("cluster.Cluster").objects.all():
        parents = {
            name: None
            for names in grants.filter(cluster=cluster).values_list("quota", "within")
            for name in names
            if name
        }
        # For a quota that does not exist, its last deletion tells the parent, or else the last attempt to create it.
        entries = apps.get_model("audit.Entry").objects.filter(cluster=cluster.name).order_by("time")
        for action, side in (("quota.create", "after"), ("quota.delete", "before")):
            for name, document in entries.filter(action=action).values_list("object", side).iterator():
                parents[name] = (document or {}).get("parent")
        objects: dict[str, dict[str, Any]] = {}
        mirrored = apps.get_model("cluster.Mirrored").objects.filter(cluster=cluster, source="quotas")
        for quota in map(json.loads, mirrored.values_list("record", flat=True)):
            parents.setdefault(quota["name"], quota.get("parent", ROOT))
            if not quota.get("observed", {}).get("deleting"):
                objects.setdefault(quota["name"], {})[quota["spec"]["namespace"]] = quota
        identities = []
        for name, parent in parents.items():
            namespaces = sorted(objects.get(name, ()))
            first: dict[str, Any] = objects[name][namespaces[0]] if namespaces else {"parent": parent}
            parent_name = first.get("parent", ROOT)
            identity = identity_model(
                cluster=cluster,
                name=name,
                key=name,
                parent_key="" if parent_name == ROOT else parent_name,
                current=True,
                uid=first.get("observed", {}).get("uid", ""),
                namespaces=namespaces,
                deleted=None if namespaces else timezone.now(),
            )
            identities.append(identity)
        identity_model.objects.bulk_create(identities, batch_size=500)
    # A restore runs all migrations in one transaction, and PostgreSQL alters no table that has checks pending.
    schema_editor.connection.check_constraints(table_names=[identity_model._meta.db_table])


class Migration(migrations.Migration):
    dependencies = [("accounts", "0002_quota_identities"), ("audit", "0001_initial")]

    operations = [migrations.RunPython(identify)]
