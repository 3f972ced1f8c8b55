"""The product's settings, pointed at a scratch folder. KOORDUI_TEST_DATABASE=postgresql chooses PostgreSQL."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from koordui.sandbox.postgres import Postgres

# The tests start hundreds of Python processes, and each would otherwise compile Django anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

SCRATCH = Path(tempfile.mkdtemp(prefix="koordui-tests-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
POSTGRES = Postgres() if os.environ.get("KOORDUI_TEST_DATABASE") == "postgresql" else None

# For this process and the stack's. It stays out of os.environ, so that a koordui which a test starts is on its own.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("KOORDUI_", "DATABASE_URL", "REDIS_URL"))
} | {
    "DJANGO_SETTINGS_MODULE": "koordui.settings",
    "DATABASE_URL": POSTGRES.url if POSTGRES else "",
    "REDIS_URL": f"unix://{SCRATCH}/redis.sock",
    "KOORDUI_DATA_DIR": str(SCRATCH),
    "KOORDUI_KUBECONFIG": str(SCRATCH / "cluster" / "kubeconfig"),
    "KOORDUI_TICK_SECONDS": "0.2",
}
with mock.patch.dict(os.environ, ENVIRONMENT, clear=True):
    from koordui.settings import *  # noqa: F403

MIDDLEWARE = ["tests.openapi.middleware", *MIDDLEWARE]  # noqa: F405
