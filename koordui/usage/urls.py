from django.urls import path

from koordui.usage import api, views

cluster_pages = [
    path("usage/", views.usage, name="usage"),
    path("usage/statement/", views.statement, name="statement"),
    path("usage/prices/", views.price_list, name="prices"),
    path("quotas/<str:name>/usage/", views.quota_usage, name="quota-usage"),
]
cluster_api = [
    path("usage/", api.UsageReportView.as_view(), name="api-usage"),
    path("usage.csv", api.UsageCsvView.as_view(), name="api-usage-csv"),
    path("statement/", api.StatementView.as_view(), name="api-statement"),
    path("statement/lines/", api.StatementLinesView.as_view(), name="api-statement-lines"),
    path("statement.csv", api.StatementCsvView.as_view(), name="api-statement-csv"),
    path("prices/", api.PricesView.as_view(), name="api-prices"),
    path("capacity/usage/", api.CapacityUsageView.as_view(), name="api-capacity-usage"),
    path("quotas/<str:name>/usage/", api.QuotaUsageView.as_view(), name="api-quota-usage"),
]
