import django.db.models.deletion
from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0007_enforce_budgets"),
        ("quotas", "0008_over_since"),
    ]

    operations = [
        migrations.CreateModel(
            name="OwedQuota",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("quota", models.TextField()),
                ("owed", koordui.db.fields.StructField()),
                ("holders", models.TextField()),
                ("since", models.DateTimeField()),
                ("ended", models.DateTimeField(null=True)),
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
                "constraints": [models.UniqueConstraint(fields=("cluster", "quota"), name="one_owed_quota")],
            },
        ),
    ]
