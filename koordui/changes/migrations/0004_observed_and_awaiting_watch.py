from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("changes", "0003_carry_over"),
    ]

    operations = [
        migrations.RenameField("Change", "shown", "observed"),
        migrations.RemoveIndex("Step", "awaited_steps"),
        migrations.RenameField("Step", "awaited", "awaiting_watch"),
        migrations.AddIndex(
            "Step", models.Index(condition=models.Q(awaiting_watch=True), fields=["name"], name="steps_awaiting_watch")
        ),
    ]
