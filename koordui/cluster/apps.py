from django.apps import AppConfig


class ClusterConfig(AppConfig):
    name = "koordui.cluster"

    def ready(self) -> None:
        from koordui.celery import app as celery_app
        from koordui.cluster import watches

        # Every process may start a task, so each must know where the broker is.
        celery_app.set_default()
        watches.register(watches.NODES)
        watches.register(watches.PODS)
        watches.register(watches.SCHEDULER)
        watches.register(watches.COMPONENTS)
        watches.register(watches.MANAGERS)
        watches.register(watches.MANAGER_LEASES)
        watches.register(watches.WEBHOOKS)
