from django.apps import AppConfig


class NotificationsConfig(AppConfig):
    name = "koordui.notifications"

    def ready(self) -> None:
        from koordui.notifications.findings import findings
        from koordui.web.findings import SOURCES

        SOURCES.append(findings)
