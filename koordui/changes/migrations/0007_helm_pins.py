from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0006_config_map"),
    ]

    operations = [
        migrations.AddField(
            model_name="pin",
            name="chart",
            field=koordui.db.fields.StructField(default=None, null=True),
        ),
        migrations.AddField(
            model_name="pin",
            name="helm_only",
            field=models.BooleanField(db_default=False, default=False),
        ),
    ]
