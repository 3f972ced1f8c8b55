from django.apps import AppConfig


class QuotasConfig(AppConfig):
    name = "quotas"

    def ready(self) -> None:
        from koordui.changes import handlers, preview
        from koordui.cluster import watches, workqueue
        from quotas.changes.handler import QuotaHandler
        from quotas.changes.preview import assess_operations
        from quotas.reconcile import identities
        from quotas.reconcile.reconciler import RECONCILER
        from quotas.watches import NAMESPACES, PROFILES, QUOTAS

        watches.register(QUOTAS, observer=identities.observe)
        watches.register(PROFILES)
        watches.register(NAMESPACES)
        workqueue.register(RECONCILER)
        handlers.register(QuotaHandler())
        preview.register_assessor(assess_operations)
