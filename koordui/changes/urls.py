from django.urls import path

from koordui.changes import api, views
from koordui.changes.history import api as history_api
from koordui.changes.history.pages import audit

urlpatterns = [
    path("audit/", audit, name="audit"),
    path("api/v1/audit/", history_api.Entries.as_view(), name="api-audit"),
    path("api/v1/audit/export.csv", history_api.CsvExport.as_view(), name="api-audit-csv"),
    path("api/v1/audit/export.jsonl", history_api.LinesExport.as_view(), name="api-audit-jsonl"),
]
cluster_pages = [
    path("changes/", views.changes, name="changes"),
    path("changes/<int:number>/", views.change, name="change"),
    path("changes/<int:number>/decide/", views.decide, name="change-decide"),
    path("changes/<int:number>/revert/", views.again, {"verb": "Revert"}, name="change-revert"),
    path("changes/<int:number>/resume/", views.again, {"verb": "Resume"}, name="change-resume"),
    path("changes/pins/", views.pin_list, name="pins"),
]
cluster_api = [
    path("changes/", api.ChangeList.as_view(), name="api-changes"),
    path("changes/<int:id>/", api.ChangeDetail.as_view(), name="api-change"),
    path("changes/<int:id>/approve/", api.Approve.as_view(), name="api-change-approve"),
    path("changes/<int:id>/decline/", api.Decline.as_view(), name="api-change-decline"),
    path("changes/<int:id>/revert/", api.Revert.as_view(), name="api-change-revert"),
    path("changes/<int:id>/resume/", api.Resume.as_view(), name="api-change-resume"),
    path("changes/<int:id>/keep/", api.Keep.as_view(), name="api-change-keep"),
    path("changes/<int:id>/extend/", api.Extend.as_view(), name="api-change-extend"),
    path("changes/<int:id>/cancel/", api.Cancel.as_view(), name="api-change-cancel"),
    path("pins/", api.PinList.as_view(), name="api-pins"),
    path("pins/<str:kind>/<str:name>/", api.PinDetail.as_view(), name="api-pin"),
]
