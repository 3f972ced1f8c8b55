from django.urls import path

from koordui.audit import api, views

urlpatterns = [
    path("audit/", views.entry_list, name="audit"),
    path("api/v1/audit/", api.AuditListView.as_view(), name="api-audit"),
    path("api/v1/audit/export.csv", api.AuditCsvView.as_view(), name="api-audit-csv"),
    path("api/v1/audit/export.jsonl", api.AuditJsonLinesView.as_view(), name="api-audit-jsonl"),
]
