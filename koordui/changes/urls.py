from django.urls import path

from koordui.accounts.base_views import cluster_page
from koordui.changes import api, views
from koordui.changes.schedules import api as schedule_api
from koordui.changes.schedules import views as schedule_views

cluster_pages = [
    path("changes/", views.change_list, name="changes"),
    path("changes/<int:number>/", views.change_detail, name="change"),
    path("changes/<int:number>/decide/", views.decide, name="change-decide"),
    path("changes/<int:number>/revert/", cluster_page()(views.RevertEditor.as_view()), name="change-revert"),
    path("changes/<int:number>/resume/", cluster_page()(views.ResumeEditor.as_view()), name="change-resume"),
    path("changes/pins/", views.pin_list, name="pins"),
    path("planning/schedules/", schedule_views.schedule_list, name="schedules"),
    path("planning/schedules/<int:number>/", schedule_views.schedule_detail, name="schedule"),
    path("planning/schedules/<int:number>/act/", schedule_views.act, name="schedule-act"),
    path(
        "planning/schedules/<int:number>/edit/",
        cluster_page()(schedule_views.ScheduleEditor.as_view()),
        name="schedule-edit",
    ),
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
    path("calendar/", schedule_api.CalendarView.as_view(), name="api-calendar"),
    path("schedules/", schedule_api.ScheduleListView.as_view(), name="api-schedules"),
    path("schedules/<int:id>/", schedule_api.ScheduleDetailView.as_view(), name="api-schedule"),
    path("schedules/<int:id>/approve/", schedule_api.ApproveScheduleView.as_view(), name="api-schedule-approve"),
    path("schedules/<int:id>/decline/", schedule_api.DeclineScheduleView.as_view(), name="api-schedule-decline"),
    path("schedules/<int:id>/pause/", schedule_api.PauseScheduleView.as_view(), name="api-schedule-pause"),
    path("schedules/<int:id>/resume/", schedule_api.ResumeScheduleView.as_view(), name="api-schedule-resume"),
]
