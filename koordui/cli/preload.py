"""Imports what koordui's processes have in common, so that the supervisor does it once and its forks share it."""

from importlib import import_module

from koordui import heap

_MODULES = (
    "koordui.urls",
    "koordui.bootstrap",
    "celery.app.amqp",
    "celery.app.log",
    "celery.apps.beat",
    "celery.apps.worker",
    "celery.backends.base",
    "celery.bin.celery",
    "celery.concurrency.thread",
    "celery.events",
    "celery.worker.components",
    "celery.worker.consumer",
    "celery.worker.strategy",
    "kombu.transport.redis",
)
"""A module that is missing here still works. Each process that needs it then has a copy of its own."""


def preload() -> None:
    """The environment must be complete, since this reads the settings. It opens no connection and starts no thread."""
    with heap.permanent():
        import django
        from django.template import engines

        django.setup()
        for name in _MODULES:
            import_module(name)
        import_module("koordui.celery").app.loader.import_default_modules()
        engines.all()
