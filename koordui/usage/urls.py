from django.urls import path

from koordui.usage import api, views

cluster_pages = [
    path("usage/", views.usage, name="usage"),
    path("quotas/<str:name>/usage/", views.quota_usage, name="quota-usage"),
]
cluster_api = [
    path("usage/", api.Usage.as_view(), name="api-usage"),
    path("usage.csv", api.UsageFile.as_view(), name="api-usage-csv"),
    path("capacity/usage/", api.CapacityUsage.as_view(), name="api-capacity-usage"),
    path("quotas/<str:name>/usage/", api.QuotaUsage.as_view(), name="api-quota-usage"),
]
