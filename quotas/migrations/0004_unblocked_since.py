from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("quotas", "0003_starts"),
    ]

    operations = [
        migrations.AddField(
            model_name="pendingworkload",
            name="unblocked_since",
            field=models.FloatField(null=True),
        ),
    ]
