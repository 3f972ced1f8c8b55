"""Making a database and a data folder ready to serve. Safe to run at every start."""

import secrets

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import transaction

from koordui.accounts.models import Grant, Role
from koordui.audit.actors import KOORDUI
from koordui.cluster.kubeconfig import register_clusters
from koordui.cluster.watcher import is_watched

# Large files that the asset packages ship and no page loads.
_UNUSED_ASSETS = ["*.map", "redoc", "datasets", "templates", "widgetbundle.js", "htm*-4*", "ext", "rest_framework"]


def prepare() -> str | None:
    """Answers the password of ``admin`` if it had to generate one. Raises Invalid for an unusable kubeconfig."""
    call_command("migrate", verbosity=0, skip_checks=True)
    for cluster in register_clusters():
        if not is_watched(cluster):
            cluster.update(listed=False, synced=False)
    collect_static()
    return create_admin()


def collect_static() -> None:
    call_command("collectstatic", interactive=False, verbosity=0, ignore_patterns=_UNUSED_ASSETS, skip_checks=True)


def create_admin() -> str | None:
    if User.objects.exists():
        return None
    generated = None if settings.ADMIN_PASSWORD else secrets.token_urlsafe(15)
    with transaction.atomic():
        admin = User.objects.create_user("admin", password=settings.ADMIN_PASSWORD or generated)
        Grant.objects.create(user=admin, role=Role.ADMIN)
        KOORDUI.record("user.create", object=admin.username, reason="The first run creates an admin.")
    return generated
