"""Creates the tables of an empty database as the last migrations leave them. Replaying each one would take seconds.

tests/operations/test_schema.py checks that both ways give the same database.
"""

from importlib import import_module

from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.migrations.state import ProjectState

_BEYOND_MODELS = (
    ("koordui.audit.migrations.0001_without_extension", "index_text"),
    ("koordui.cluster.migrations.0001_initial", "describe_pods"),
    ("quotas.migrations.0014_quota_paths", "index_paths"),
)
"""The functions of migrations that create something which no model describes."""


def create_if_empty() -> None:
    """Run ``migrate`` afterwards, as usual."""
    if not MigrationRecorder(connection).has_table():
        create()


def create() -> ProjectState:
    """Also records every migration as applied, in the same transaction."""
    loader, applied = MigrationLoader(None), MigrationRecorder.Migration
    state = loader.project_state()
    with connection.constraint_checks_disabled(), transaction.atomic():
        with connection.schema_editor() as editor:
            editor.create_model(applied)
            for model in state.apps.get_models():
                if model._meta.can_migrate(connection):
                    editor.create_model(model)
        # The first editor creates the models' indexes only as it closes.
        with connection.schema_editor() as editor:
            for module, function in _BEYOND_MODELS:
                getattr(import_module(module), function)(state.apps, editor)
        applied.objects.bulk_create(applied(app=app, name=name) for app, name in sorted(loader.disk_migrations))
    return state
