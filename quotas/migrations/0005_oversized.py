from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("quotas", "0004_unblocked_since"),
    ]

    operations = [
        migrations.AddField(
            model_name="pendingworkload",
            name="oversized",
            field=models.IntegerField(db_default=0),
        ),
    ]
