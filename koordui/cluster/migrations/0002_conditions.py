import django.db.models.deletion
from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="cluster",
            name="behind_since",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="cluster",
            name="clock_skew",
            field=models.IntegerField(default=0),
        ),
        migrations.AddField(
            model_name="cluster",
            name="redis_down",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="cluster",
            name="unreadable",
            field=koordui.db.fields.Packed(default=list),
        ),
        migrations.CreateModel(
            name="Computed",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("computation", models.TextField()),
                ("until", models.DateTimeField()),
                (
                    "cluster",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="cluster.cluster",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("cluster", "computation"), name="one_computed")],
            },
        ),
    ]
