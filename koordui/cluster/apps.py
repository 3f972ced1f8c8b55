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
        for resource in watches.KOORDINATOR_INSTALLATION:
            watches.register(resource)
