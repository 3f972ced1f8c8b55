from importlib import import_module

from django.apps import AppConfig


class NodeResourcesConfig(AppConfig):
    name = "noderesources"

    def ready(self) -> None:
        # Each of these registers itself with the watcher or the write path.
        for module in (
            "watches",
            "reconcile.reconciler",
            "changes.handler",
        ):
            import_module(f"{self.name}.{module}")
