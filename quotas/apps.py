from functools import partial
from importlib import import_module

from django.apps import AppConfig


class QuotasConfig(AppConfig):
    name = "quotas"

    def ready(self) -> None:
        from quotas.reconcile import identities
        from quotas.watches import QUOTAS

        # Each of these registers itself with the watcher or the write path.
        for module in ("reconcile.reconciler", "changes.handler"):
            import_module(f"{self.name}.{module}")
        assert QUOTAS.observer
        QUOTAS.observer = partial(identities.observe, QUOTAS.observer)
