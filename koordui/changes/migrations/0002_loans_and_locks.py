import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import koordui.db.fields


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="change",
            name="approver",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to=settings.AUTH_USER_MODEL
            ),
        ),
        migrations.AddField(
            model_name="change",
            name="cancelled_by",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="change",
            name="decided_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="change",
            name="ends_with",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="+", to="changes.change"
            ),
        ),
        migrations.AddField(
            model_name="change",
            name="locks",
            field=koordui.db.fields.Packed(default=dict),
        ),
        migrations.AddField(
            model_name="change",
            name="size",
            field=models.IntegerField(default=0),
        ),
        migrations.AlterField(
            model_name="change",
            name="state",
            field=models.TextField(
                choices=[
                    ("proposed", "Proposed"),
                    ("declined", "Declined"),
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
            name="LentObject",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("kind", models.TextField()),
                ("name", models.TextField()),
                ("undo", koordui.db.fields.Packed()),
                (
                    "change",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="lent", to="changes.change"
                    ),
                ),
            ],
        ),
    ]
