from django.apps import AppConfig


class NodeResourcesConfig(AppConfig):
    name = "noderesources"

    def ready(self) -> None:
        from koordui.changes import handlers, outside_edits
        from koordui.cluster import watches, workqueue
        from noderesources.changes.handler import HANDLER
        from noderesources.reconcile.reconciler import RECONCILER, leave_config_map
        from noderesources.watches import DEVICES, METRICS, RESERVATIONS, TOPOLOGIES

        watches.register(watches.SLO, observer=outside_edits.record_edits, on_move=leave_config_map)
        watches.register(METRICS)
        watches.register(DEVICES)
        watches.register(TOPOLOGIES)
        watches.register(RESERVATIONS)
        workqueue.register(RECONCILER)
        handlers.register(HANDLER)
