import re

from django.apps.registry import Apps
from django.db import migrations


def hold_older_releases(apps: Apps, schema_editor: object) -> None:
    """Control mode wrote v1.8's values to every cluster, and now follows its release. An admin previews that first."""
    clusters = apps.get_model("cluster", "Cluster").objects
    for cluster in clusters.filter(mode="control"):
        options = cluster.detected | cluster.overrides
        if re.match(r"v(0|1\.[0-7])\b", str(options.get("managerVersion") or options.get("version"))):
            clusters.filter(pk=cluster.pk).update(held=True)


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0005_restore_after_helm"),
    ]

    operations = [
        migrations.RunPython(hold_older_releases, migrations.RunPython.noop),
    ]
