import django.db.models.deletion
from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0007_enforce_budgets"),
        ("quotas", "0009_owed"),
    ]

    operations = [
        migrations.CreateModel(
            name="GpuHole",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("code", models.TextField()),
                ("quota", models.TextField()),
                ("subject", models.TextField()),
                ("hole", koordui.db.fields.StructField()),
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
                "constraints": [
                    models.UniqueConstraint(fields=("cluster", "quota", "code", "subject"), name="one_gpu_hole")
                ],
            },
        ),
    ]
