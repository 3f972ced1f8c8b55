import uuid

import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("cluster", "0007_enforce_budgets"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Destination",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.TextField(default="")),
                (
                    "kind",
                    models.TextField(
                        choices=[
                            ("smtp", "Mail server"),
                            ("email", "E-mail"),
                            ("slack", "Slack"),
                            ("teams", "Teams"),
                            ("dingtalk", "DingTalk"),
                            ("feishu", "Feishu"),
                            ("webhook", "Webhook"),
                        ]
                    ),
                ),
                ("enabled", models.BooleanField(default=True)),
                ("address", models.TextField(default="")),
                ("domains", koordui.db.fields.StructField(default=list)),
                ("sealed", models.TextField(default="")),
                ("events", koordui.db.fields.StructField(default=list)),
                ("quota_key", models.TextField(default="")),
                ("since", models.DateTimeField(default=django.utils.timezone.now)),
                ("due", models.DateTimeField(default=django.utils.timezone.now)),
                ("last_attempt", models.DateTimeField(null=True)),
                ("error", models.TextField(default="")),
                ("failures", models.IntegerField(default=0)),
                ("dropped", models.IntegerField(default=0)),
                (
                    "cluster",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="cluster.cluster"
                    ),
                ),
                (
                    "user",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("event", models.TextField()),
                ("subject", models.TextField(default="")),
                ("audience", models.TextField(default="")),
                ("title", models.TextField(default="")),
                ("uid", models.UUIDField(default=uuid.uuid4)),
                ("created", models.DateTimeField(default=django.utils.timezone.now)),
                ("due", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "cluster",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="cluster.cluster"
                    ),
                ),
                (
                    "destination",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="messages",
                        to="notifications.destination",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="SeenEvents",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("keys", koordui.db.fields.StructField(default=list)),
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
        ),
        migrations.CreateModel(
            name="SeenFindings",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("audience", models.TextField()),
                ("states", koordui.db.fields.StructField(default=dict)),
                ("checked", models.DateTimeField()),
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
        ),
        migrations.AddConstraint(
            model_name="destination",
            constraint=models.UniqueConstraint(
                condition=models.Q(("user", None)), fields=("name",), name="one_destination_name"
            ),
        ),
        migrations.AddConstraint(
            model_name="destination",
            constraint=models.UniqueConstraint(
                condition=models.Q(("kind", "smtp")), fields=("kind",), name="one_mail_server"
            ),
        ),
        migrations.AddConstraint(
            model_name="message",
            constraint=models.UniqueConstraint(
                fields=("destination", "cluster", "event", "subject"), name="one_message"
            ),
        ),
        migrations.AddConstraint(
            model_name="seenevents",
            constraint=models.UniqueConstraint(fields=("cluster",), name="one_seen_events"),
        ),
        migrations.AddConstraint(
            model_name="seenfindings",
            constraint=models.UniqueConstraint(fields=("cluster", "audience"), name="one_seen_findings"),
        ),
    ]
