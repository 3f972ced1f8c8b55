"""The table keeps its name, so that its trigger and its search index are not touched."""

from django.db import migrations


class Migration(migrations.Migration):
    # The migration of accounts reads the model under its old name.
    dependencies = [("audit", "0002_approver"), ("accounts", "0003_identify_quotas")]

    operations = [
        migrations.AlterModelTable("Entry", "audit_entry"),
        migrations.RenameModel("Entry", "AuditEntry"),
    ]
