from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0004_observed_and_awaiting_watch"),
    ]

    operations = [
        migrations.AddField(
            model_name="change",
            name="return_url",
            field=models.TextField(db_default="", default=""),
        ),
    ]
