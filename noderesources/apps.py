from django.apps import AppConfig


class NodeResourcesConfig(AppConfig):
    name = "noderesources"

    def ready(self) -> None:
        from koordui.changes import outside_edits
        from koordui.cluster import computations, sources
        from noderesources.changes.handler import HANDLER
        from noderesources.reconcile.reconciler import RECONCILER
        from noderesources.watches import DEVICES, METRICS, TOPOLOGIES

        sources.register(METRICS)
        sources.register(DEVICES)
        sources.register(TOPOLOGIES)
        computations.register(RECONCILER)
        outside_edits.register(HANDLER)
