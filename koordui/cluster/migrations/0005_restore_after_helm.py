from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0004_locations"),
    ]

    operations = [
        migrations.AddField(
            model_name="cluster",
            name="restore_after_helm",
            field=models.BooleanField(db_default=True, default=True),
        ),
    ]
