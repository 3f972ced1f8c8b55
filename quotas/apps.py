from django.apps import AppConfig


class QuotasConfig(AppConfig):
    name = "quotas"

    def ready(self) -> None:
        from koordui.changes import handlers, preview
        from koordui.cluster import watches, workqueue
        from quotas.changes.handler import QuotaHandler
        from quotas.changes.preview import assess_operations
        from quotas.evictions import recording
        from quotas.reclaim.handler import EvictionHandler
        from quotas.reconcile import identities, reconciler, starts
        from quotas.watches import COLOCATION_PROFILES, NAMESPACES, POD_GROUPS, PRIORITY_CLASSES, PROFILES, QUOTAS

        watches.register(QUOTAS, observer=identities.observe)
        watches.register(PROFILES)
        watches.register(NAMESPACES)
        watches.register(POD_GROUPS)
        watches.register(COLOCATION_PROFILES)
        watches.register(PRIORITY_CLASSES)
        watches.PODS.batch_observer = recording.OBSERVER
        workqueue.register(reconciler.RECONCILER)
        workqueue.register(starts.RECONCILER)
        handlers.register(QuotaHandler())
        handlers.register(EvictionHandler())
        preview.register_assessor(assess_operations)
