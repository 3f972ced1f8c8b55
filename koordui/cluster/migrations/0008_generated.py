from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0007_enforce_budgets"),
    ]

    operations = [
        migrations.AddField(
            model_name="cluster",
            name="generated_until",
            field=models.DateTimeField(null=True),
        ),
    ]
