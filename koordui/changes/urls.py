from django.urls import path

from koordui.changes import api, pages

cluster_pages = [
    path("changes/", pages.changes, name="changes"),
    path("changes/<int:number>/", pages.change, name="change"),
    path("changes/<int:number>/decide/", pages.decide, name="change-decide"),
    path("changes/<int:number>/revert/", pages.again, {"verb": "Revert"}, name="change-revert"),
    path("changes/<int:number>/resume/", pages.again, {"verb": "Resume"}, name="change-resume"),
    path("changes/pins/", pages.pin_list, name="pins"),
]
cluster_api = [
    path("changes/", api.ChangeList.as_view(), name="api-changes"),
    path("changes/<int:id>/", api.ChangeDetail.as_view(), name="api-change"),
    path("changes/<int:id>/approve/", api.Approve.as_view(), name="api-change-approve"),
    path("changes/<int:id>/decline/", api.Decline.as_view(), name="api-change-decline"),
    path("changes/<int:id>/revert/", api.Revert.as_view(), name="api-change-revert"),
    path("changes/<int:id>/resume/", api.Resume.as_view(), name="api-change-resume"),
    path("changes/<int:id>/keep/", api.Keep.as_view(), name="api-change-keep"),
    path("pins/", api.PinList.as_view(), name="api-pins"),
    path("pins/<str:kind>/<str:name>/", api.PinDetail.as_view(), name="api-pin"),
]
