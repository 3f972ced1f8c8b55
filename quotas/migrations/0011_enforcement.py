import django.db.models.deletion
from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0007_enforce_budgets"),
        ("quotas", "0010_gpu_holes"),
    ]

    operations = [
        migrations.CreateModel(
            name="EnforcementStatus",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due", models.BooleanField(default=False)),
                ("check_wanted", models.BooleanField(default=False)),
                ("switched_off", models.DateTimeField(null=True)),
                ("keys", koordui.db.fields.StructField(null=True)),
                ("keys_digest", models.TextField(default="")),
                ("supported", models.BooleanField(null=True)),
                ("unsupported_reason", models.TextField(default="")),
                ("policy_found", models.BooleanField(default=False)),
                ("policy_digest", models.TextField(default="")),
                ("policy_error", models.TextField(default="")),
                ("policy_checked", models.DateTimeField(null=True)),
                ("policy_removed", models.DateTimeField(null=True)),
                ("worked", models.DateTimeField(null=True)),
                ("failed_pods", models.IntegerField(default=0)),
                ("pod_error", models.TextField(default="")),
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
                "constraints": [models.UniqueConstraint(fields=("cluster",), name="one_enforcement_status")],
            },
        ),
        migrations.CreateModel(
            name="PodNarrowing",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("before", koordui.db.fields.StructField()),
                ("after", koordui.db.fields.StructField()),
                ("sent", models.BooleanField(default=False)),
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
                "indexes": [models.Index(fields=["cluster"], name="narrowings_by_cluster")],
            },
        ),
    ]
