from django.db import migrations

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("quotas", "0012_generated"),
    ]

    operations = [
        migrations.AddField(
            model_name="clustertotals",
            name="available",
            field=koordui.db.fields.StructField(null=True),
        ),
    ]
