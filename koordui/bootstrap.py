"""Prepares the database and the data folder. It is safe to run at every start."""

import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction

from koordui.accounts.models import Grant, Role
from koordui.audit.actors import KOORDUI
from koordui.cluster.kubeconfig import register_clusters
from koordui.cluster.watcher import is_watched
from koordui.db import schema

# Large files that the asset packages ship and no page loads.
_UNUSED_ASSETS = ["*.map", "redoc", "datasets", "templates", "widgetbundle.js", "htm*-4*", "ext", "rest_framework"]
_ADVISORY_LOCK = int.from_bytes(b"koordui")


def prepare_database() -> str | None:
    """Returns the password of ``admin`` if it generated one. Raises Invalid for an unusable kubeconfig."""
    with _migration_lock():
        schema.create_if_empty()
        call_command("migrate", verbosity=0, skip_checks=True)
        for cluster in register_clusters():
            if not is_watched(cluster):
                cluster.update(listed=False, synced=False)
        return create_admin()


@contextmanager
def _migration_lock() -> Iterator[None]:
    """Replicas start at the same time. A lease cannot be the lock, since its table may not exist yet."""
    if connection.vendor == "sqlite":
        with (settings.DATA_DIR / "migrate.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        return
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [_ADVISORY_LOCK])
    try:
        yield
    finally:
        connection.close()


def collect_static() -> None:
    call_command("collectstatic", interactive=False, verbosity=0, ignore_patterns=_UNUSED_ASSETS, skip_checks=True)


def create_admin() -> str | None:
    if User.objects.exists():
        return None
    generated = None if settings.ADMIN_PASSWORD else secrets.token_urlsafe(15)
    with transaction.atomic():
        admin = User.objects.create_user("admin", password=settings.ADMIN_PASSWORD or generated)
        Grant.objects.create(user=admin, role=Role.ADMIN)
        KOORDUI.record("user.create", object=admin.username, reason="koordui creates this admin at its first start.")
    return generated
