import os
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from django.conf import settings
from django.core.signals import request_finished
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.dispatch import receiver
from django.urls import reverse

from koordui import heap

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "koordui.settings")
# This runs before gunicorn forks, so its workers share the views and the compiled URL patterns.
with heap.permanent():
    _django = get_wsgi_application()
    reverse("healthz")
os.register_at_fork(after_in_child=heap.trim_regularly)


@receiver(request_finished)
def _free_page_cache(**_: object) -> None:
    """Each thread's SQLite connection would keep 2 MB of pages, which the next write by any process makes useless."""
    if connection.vendor == "sqlite" and connection.connection:
        connection.connection.execute("PRAGMA shrink_memory")


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    """Accepts requests with or without the path of KOORDUI_URL, since some proxies strip it and an Ingress cannot."""
    if (prefix := settings.FORCE_SCRIPT_NAME) and f"{environ['PATH_INFO']}/".startswith(f"{prefix}/"):
        environ["PATH_INFO"] = environ["PATH_INFO"].removeprefix(prefix)
    return _django(environ, start_response)
