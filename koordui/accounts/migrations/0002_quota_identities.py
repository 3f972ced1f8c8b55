import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0001_initial"),
        ("cluster", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="grant",
            name="quota_key",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="grant",
            name="replaced",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="grant",
            name="within_key",
            field=models.TextField(default=""),
        ),
        migrations.CreateModel(
            name="QuotaIdentity",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.TextField()),
                ("key", models.TextField()),
                ("parent_key", models.TextField(null=True)),
                ("current", models.BooleanField(default=False)),
                ("uid", models.TextField(default="")),
                ("namespaces", models.JSONField(default=list)),
                ("created", models.DateTimeField(default=django.utils.timezone.now)),
                ("deleted", models.DateTimeField(null=True)),
                ("returned", models.DateTimeField(null=True)),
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
                    models.Index(fields=["cluster", "name"], name="accounts_qu_cluster_5afafc_idx"),
                    models.Index(fields=["cluster", "parent_key"], name="accounts_qu_cluster_597d77_idx"),
                ],
                "constraints": [models.UniqueConstraint(fields=("cluster", "key"), name="one_quota_key")],
            },
        ),
    ]
