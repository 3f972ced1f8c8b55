"""Imports what koordui's processes have in common, so that the supervisor does it once and its forks share it."""

import gc
from importlib import import_module

_MODULES = (
    "koordui.urls",
    "koordui.bootstrap",
    "celery.apps.worker",
    "celery.bin.celery",
    "kombu.transport.redis",
)


def preload() -> None:
    """The environment must be complete, since this reads the settings. It opens no connection and starts no thread."""
    import django

    # Collecting would leave gaps among the modules' objects. A fork would fill them, and so copy the pages around them.
    gc.disable()
    django.setup()
    for name in _MODULES:
        import_module(name)
    gc.freeze()
    gc.enable()
