from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def index_paths(apps: object, editor: BaseDatabaseSchemaEditor) -> None:
    """With this index, SQLite finds the quotas of a subtree without reading every long row.

    PostgreSQL does not need it, and would refuse the row of a quota whose path is very long.
    """
    if editor.connection.vendor == "sqlite":
        editor.execute(
            "CREATE INDEX IF NOT EXISTS quota_paths ON quotas_quota (cluster_id, name, path, depth, is_parent,"
            ' "over", starved, borrowing, lending, defective, over_budget, differs_since)'
        )


def drop_index(apps: object, editor: BaseDatabaseSchemaEditor) -> None:
    editor.execute("DROP INDEX IF EXISTS quota_paths")


class Migration(migrations.Migration):
    dependencies = [
        ("quotas", "0013_available"),
    ]

    operations = [
        migrations.RunPython(index_paths, drop_index),
    ]
