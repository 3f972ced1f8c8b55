from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0006_hold_older_releases"),
    ]

    operations = [
        migrations.AddField(
            model_name="cluster",
            name="enforce_budgets",
            field=models.BooleanField(db_default=False, default=False),
        ),
    ]
