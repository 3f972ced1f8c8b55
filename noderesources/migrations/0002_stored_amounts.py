from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def forget_digests(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """So that the computation at the next start writes every row again, with the new columns."""
    apps.get_model("noderesources", "Node").objects.using(schema_editor.connection.alias).update(digest="")


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0001_initial"),
        ("noderesources", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="batch_cpu_stored",
            field=models.FloatField(db_default=0),
        ),
        migrations.AddField(
            model_name="node",
            name="batch_memory_stored",
            field=models.FloatField(db_default=0),
        ),
        migrations.AddField(
            model_name="node",
            name="mid_cpu_stored",
            field=models.FloatField(db_default=0),
        ),
        migrations.AddField(
            model_name="node",
            name="mid_memory_stored",
            field=models.FloatField(db_default=0),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(
                fields=["cluster", "mid_cpu_stored", "mid_memory_stored", "batch_cpu_stored", "batch_memory_stored"],
                name="node_stored",
            ),
        ),
        migrations.RunPython(forget_digests, migrations.RunPython.noop),
    ]
