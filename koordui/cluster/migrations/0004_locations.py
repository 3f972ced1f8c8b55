from django.apps.registry import Apps
from django.db import migrations, models

import koordui.core.scheduler_restarts
import koordui.db.fields


def forget_managers(apps: Apps, schema_editor: object) -> None:
    """The watch on all Deployments has replaced the one on those named koord-manager."""
    for model in ("WatchStatus", "MirroredObject"):
        apps.get_model("cluster", model).objects.filter(resource="managers").delete()


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0003_plain_names"),
    ]

    operations = [
        migrations.AddField(
            model_name="cluster",
            name="detection_notes",
            field=koordui.db.fields.StructField(db_default=models.Value("[]", models.TextField()), default=list),
        ),
        migrations.AddField(
            model_name="cluster",
            name="locations",
            field=koordui.db.fields.StructField(null=True),
        ),
        migrations.AddField(
            model_name="cluster",
            name="scheduler_config",
            field=koordui.db.fields.StructField(
                db_default=models.Value("{}", models.TextField()),
                default=koordui.core.scheduler_restarts.SchedulerConfigHistory,
            ),
        ),
        migrations.RunPython(forget_managers, migrations.RunPython.noop),
    ]
