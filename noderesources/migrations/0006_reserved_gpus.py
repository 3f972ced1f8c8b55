from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("noderesources", "0005_node_info"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="gpu_reserved",
            field=models.FloatField(db_default=0),
        ),
    ]
