import gc
import os
from collections.abc import Iterable
from importlib import import_module
from wsgiref.types import StartResponse, WSGIEnvironment

from django.conf import settings
from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "koordui.settings")
_django = get_wsgi_application()
# Import the views and freeze them before gunicorn forks, so that its workers keep sharing that memory.
import_module(settings.ROOT_URLCONF)
gc.freeze()


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    """Accepts requests with or without the path of KOORDUI_URL, since some proxies strip it and an Ingress cannot."""
    if (prefix := settings.FORCE_SCRIPT_NAME) and f"{environ['PATH_INFO']}/".startswith(f"{prefix}/"):
        environ["PATH_INFO"] = environ["PATH_INFO"].removeprefix(prefix)
    return _django(environ, start_response)
