from django.apps.registry import Apps
from django.conf import settings
from django.db import migrations, models


def name_config_map(apps: Apps, schema_editor: object) -> None:
    """Earlier releases wrote only to this ConfigMap."""
    apps.get_model("changes", "Change").objects.update(
        config_map=f"{settings.KOORDINATOR_NAMESPACE}/slo-controller-config"
    )


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0005_return_url"),
    ]

    operations = [
        migrations.AddField(
            model_name="change",
            name="config_map",
            field=models.TextField(db_default="", default=""),
        ),
        migrations.RunPython(name_config_map, migrations.RunPython.noop),
    ]
