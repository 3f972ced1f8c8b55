from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("quotas", "0011_enforcement"),
    ]

    operations = [
        migrations.AddField(
            model_name="eviction",
            name="generated",
            field=models.BooleanField(db_default=False, default=False),
        ),
    ]
