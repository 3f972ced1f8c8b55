from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("audit", "0001_initial")]

    operations = [
        # On SQLite, AddField would copy the whole history to a new table, and drop the trigger of its text index.
        migrations.RunSQL(
            "ALTER TABLE audit_entry ADD COLUMN approver text NOT NULL DEFAULT ''",
            "ALTER TABLE audit_entry DROP COLUMN approver",
            state_operations=[migrations.AddField("entry", "approver", models.TextField(db_default="", default=""))],
        )
    ]
