import django.db.models.deletion
from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("cluster", "0007_enforce_budgets"),
        ("usage", "0002_plain_names"),
    ]

    operations = [
        migrations.AddField(
            model_name="sample",
            name="has_quota_totals",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="sample",
            name="next_minute",
            field=models.IntegerField(null=True),
        ),
        migrations.CreateModel(
            name="PriceList",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("currency", models.TextField(default="")),
                ("time_zone", models.TextField(default="UTC")),
                ("prices", koordui.db.fields.StructField(default=list)),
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
                "constraints": [models.UniqueConstraint(fields=("cluster",), name="one_price_list")],
            },
        ),
        migrations.CreateModel(
            name="QuotaVersion",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("path", models.TextField()),
                ("labels", models.TextField()),
                ("first_minute", models.IntegerField()),
                ("last_minute", models.IntegerField(null=True)),
                ("final", koordui.db.fields.StructField(null=True)),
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
                "indexes": [models.Index(fields=["cluster", "last_minute"], name="quota_versions_by_end")],
            },
        ),
        migrations.CreateModel(
            name="ResourceTotals",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("resource", models.TextField()),
                ("data", models.BinaryField()),
                (
                    "sample",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="totals",
                        to="usage.sample",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("sample", "resource"), name="one_resource_totals")],
            },
        ),
    ]
