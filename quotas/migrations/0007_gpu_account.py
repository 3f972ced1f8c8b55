from django.apps.registry import Apps
from django.db import migrations, models

import koordui.db.fields


def await_next_sync(apps: Apps, _: object) -> None:
    """The stored sums of pods have no cards. The end of the next sync computes every row again."""
    apps.get_model("cluster", "Cluster").objects.update(listed=False, synced=False)


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0007_enforce_budgets"),
        ("quotas", "0006_evictions"),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="quota",
            name="quota_states",
        ),
        migrations.AddField(
            model_name="clustertotals",
            name="gpus",
            field=koordui.db.fields.StructField(null=True),
        ),
        migrations.AddField(
            model_name="quota",
            name="gpus",
            field=koordui.db.fields.StructField(db_default=models.Value("[]")),
        ),
        migrations.AddField(
            model_name="quota",
            name="over_budget",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddIndex(
            model_name="quota",
            index=models.Index(
                fields=[
                    "cluster",
                    "name",
                    "depth",
                    "is_parent",
                    "over",
                    "starved",
                    "borrowing",
                    "lending",
                    "defective",
                    "over_budget",
                    "differs_since",
                ],
                name="quota_states",
            ),
        ),
        migrations.RunPython(await_next_sync, migrations.RunPython.noop),
    ]
