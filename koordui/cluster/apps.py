from importlib import import_module

from django.apps import AppConfig


class ClusterConfig(AppConfig):
    name = "koordui.cluster"

    def ready(self) -> None:
        # Whichever process starts a task must know where the broker is.
        import_module("koordui.celery")
