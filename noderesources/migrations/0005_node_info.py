from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0003_plain_names"),
        ("noderesources", "0004_plain_names"),
    ]

    operations = [
        migrations.AddField(
            model_name="node",
            name="info",
            field=models.TextField(db_default=""),
        ),
        migrations.AddField(
            model_name="node",
            name="info_digest",
            field=models.TextField(db_default=""),
        ),
        migrations.AddIndex(
            model_name="node",
            index=models.Index(fields=["cluster", "name", "info_digest"], name="node_info_digests"),
        ),
    ]
