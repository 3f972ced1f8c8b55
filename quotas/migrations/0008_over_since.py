from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("quotas", "0007_gpu_account"),
    ]

    operations = [
        migrations.AddField(
            model_name="quota",
            name="over_since",
            field=models.DateTimeField(null=True),
        ),
    ]
