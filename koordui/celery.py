"""The Celery app. Pending work lives in the database, so a task only says where to look, and the sweeps look again."""

import os
import warnings

from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "koordui.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "true")
# The warning is about pickled messages, and only JSON is accepted.
warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")

app = Celery("koordui")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
