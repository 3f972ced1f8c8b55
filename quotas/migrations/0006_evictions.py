import django.db.models.deletion
from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0007_enforce_budgets"),
        ("quotas", "0005_oversized"),
    ]

    operations = [
        migrations.CreateModel(
            name="Eviction",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("uid", models.TextField()),
                ("time", models.DateTimeField()),
                ("key", models.TextField()),
                ("workload", models.TextField()),
                ("node", models.TextField()),
                ("priority", models.IntegerField(null=True)),
                ("held", koordui.db.fields.StructField()),
                ("cards", koordui.db.fields.StructField()),
                ("quota", models.TextField()),
                ("scope", models.TextField()),
                ("cause", models.TextField()),
                ("mark", koordui.db.fields.StructField()),
                ("circumstances", koordui.db.fields.StructField()),
                ("for_pod", models.TextField()),
                ("for_quota", models.TextField()),
                ("for_scope", models.TextField()),
                ("change", models.BigIntegerField(null=True)),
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
                "indexes": [
                    models.Index(
                        fields=["cluster", "time", "scope", "cause", "key", "workload", "node", "quota"],
                        name="evictions_by_time",
                    )
                ],
                "constraints": [models.UniqueConstraint(fields=("cluster", "uid"), name="one_eviction")],
            },
        ),
    ]
