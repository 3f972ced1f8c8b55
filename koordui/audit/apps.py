from django.apps import AppConfig
from django.db.models.signals import post_migrate

from koordui.audit import text_index


class AuditConfig(AppConfig):
    name = "koordui.audit"

    def ready(self) -> None:
        post_migrate.connect(text_index.create_if_possible, sender=self)
