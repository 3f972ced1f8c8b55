from django.urls import path

from koordui.accounts.base_views import cluster_page
from koordui.changes import api, views

cluster_pages = [
    path("changes/", views.change_list, name="changes"),
    path("changes/<int:number>/", views.change_detail, name="change"),
    path("changes/<int:number>/decide/", views.decide, name="change-decide"),
    path("changes/<int:number>/revert/", cluster_page()(views.RevertEditor.as_view()), name="change-revert"),
    path("changes/<int:number>/resume/", cluster_page()(views.ResumeEditor.as_view()), name="change-resume"),
    path("changes/pins/", views.pin_list, name="pins"),
]
cluster_api = [
    path("changes/", api.ChangeListView.as_view(), name="api-changes"),
    path("changes/<int:id>/", api.ChangeDetailView.as_view(), name="api-change"),
    path("changes/<int:id>/approve/", api.ApproveView.as_view(), name="api-change-approve"),
    path("changes/<int:id>/decline/", api.DeclineView.as_view(), name="api-change-decline"),
    path("changes/<int:id>/revert/", api.RevertView.as_view(), name="api-change-revert"),
    path("changes/<int:id>/resume/", api.ResumeView.as_view(), name="api-change-resume"),
    path("changes/<int:id>/keep/", api.KeepView.as_view(), name="api-change-keep"),
    path("changes/<int:id>/extend/", api.ExtendView.as_view(), name="api-change-extend"),
    path("changes/<int:id>/cancel/", api.CancelView.as_view(), name="api-change-cancel"),
    path("pins/", api.PinListView.as_view(), name="api-pins"),
    path("pins/<str:kind>/<str:name>/", api.PinDetailView.as_view(), name="api-pin"),
]
