"""Like 0001_initial, but it does not need pg_trgm. On PostgreSQL, koordui.audit.text_index adds the index if it can."""

from importlib import import_module

from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

_initial = import_module("koordui.audit.migrations.0001_initial")


def index_text(apps: object, editor: BaseDatabaseSchemaEditor) -> None:
    if editor.connection.vendor == "sqlite":
        _initial.index_text(apps, editor)


class Migration(migrations.Migration):
    initial = True

    replaces = [("audit", "0001_initial")]

    operations = [_initial.Migration.operations[0], migrations.RunPython(index_text)]
