from django.urls import include, path

from koordui.accounts import urls as accounts
from koordui.accounts.api import ApiReferenceView, SchemaView
from koordui.audit import urls as audit
from koordui.changes import urls as changes
from koordui.notifications import urls as notifications
from koordui.operating.metrics import MetricsView
from koordui.overview import urls as overview
from koordui.usage import urls as usage
from koordui.web.views import healthz
from noderesources import urls as noderesources
from quotas import urls as quotas

_APPS = (overview, usage, quotas, noderesources, changes)

urlpatterns = [
    path("api/v1/clusters/<str:cluster>/", include([url for app in _APPS for url in app.cluster_api])),
    path("clusters/<str:cluster>/", include([url for app in _APPS for url in app.cluster_pages])),
    *overview.urlpatterns,
    *accounts.urlpatterns,
    *audit.urlpatterns,
    *notifications.urlpatterns,
    path("healthz", healthz, name="healthz"),
    path("metrics", MetricsView.as_view(), name="metrics"),
    path("api/schema/", SchemaView.as_view(), name="schema"),
    path("api/docs/", ApiReferenceView.as_view(), name="api-docs"),
]

handler400 = "koordui.web.views.bad_request"
handler403 = "koordui.web.views.forbidden"
handler404 = "koordui.web.views.not_found"
handler500 = "koordui.web.views.server_error"
