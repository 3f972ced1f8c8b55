from importlib import import_module

from django.apps import AppConfig


class QuotasConfig(AppConfig):
    name = "quotas"

    def ready(self) -> None:
        # Each of these registers itself with the watcher or the write path.
        for module in ("sources", "compute.run", "handler.kind"):
            import_module(f"{self.name}.{module}")
