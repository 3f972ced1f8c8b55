import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0007_helm_pins"),
        ("cluster", "0007_enforce_budgets"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="change",
            name="starts_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AlterField(
            model_name="change",
            name="source",
            field=models.TextField(
                choices=[
                    ("console", "Console"),
                    ("api", "Api"),
                    ("outside", "Outside"),
                    ("loan", "Loan"),
                    ("pin", "Pin"),
                    ("schedule", "Schedule"),
                ]
            ),
        ),
        migrations.AlterField(
            model_name="change",
            name="state",
            field=models.TextField(
                choices=[
                    ("proposed", "Proposed"),
                    ("declined", "Declined"),
                    ("scheduled", "Scheduled"),
                    ("queued", "Queued"),
                    ("applying", "Applying"),
                    ("applied", "Applied"),
                    ("conflict", "Conflict"),
                    ("failed", "Failed"),
                    ("partial", "Partial"),
                    ("cancelled", "Cancelled"),
                ]
            ),
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("created", models.DateTimeField(default=django.utils.timezone.now)),
                ("actor", models.TextField()),
                ("reason", models.TextField(default="")),
                ("operations", koordui.db.fields.StructField(default=list)),
                ("weekly", models.TextField()),
                ("time_zone", models.TextField()),
                ("harms", koordui.db.fields.StructField(default=list)),
                ("scope", models.TextField(default="")),
                ("config_map", models.TextField(default="")),
                ("revision", models.IntegerField(default=1)),
                (
                    "state",
                    models.TextField(
                        choices=[
                            ("proposed", "Proposed"),
                            ("declined", "Declined"),
                            ("active", "Active"),
                            ("paused", "Paused"),
                            ("suspended", "Suspended"),
                            ("obsolete", "Obsolete"),
                        ]
                    ),
                ),
                ("updated", models.DateTimeField(default=django.utils.timezone.now)),
                ("decided_by", models.TextField(default="")),
                ("next_start", models.DateTimeField(db_index=True, null=True)),
                ("problems", koordui.db.fields.StructField(default=list)),
                (
                    "approver",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "author",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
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
                "abstract": False,
            },
        ),
        migrations.AddField(
            model_name="change",
            name="schedule",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="changes", to="changes.schedule"
            ),
        ),
    ]
