from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("web", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="submission",
            name="later_answer",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="submission",
            name="location",
            field=models.TextField(default=""),
        ),
    ]
