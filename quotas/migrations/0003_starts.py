from django.apps.registry import Apps
from django.db import migrations, models

import koordui.db.fields


def await_next_sync(apps: Apps, _: object) -> None:
    """The stored pods lack what decides whether they start, so nothing is computed until they are listed again."""
    apps.get_model("cluster", "Cluster").objects.update(listed=False, synced=False)


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0003_plain_names"),
        ("quotas", "0002_plain_names"),
    ]

    operations = [
        migrations.AddField(
            model_name="pendingworkload",
            name="cause",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="pendingworkload",
            name="start",
            field=koordui.db.fields.StructField(null=True),
        ),
        migrations.AddField(
            model_name="pendingworkload",
            name="starting",
            field=models.IntegerField(db_default=0),
        ),
        migrations.RunPython(await_next_sync, migrations.RunPython.noop),
    ]
