from django.urls import path

from koordui.accounts.base_views import cluster_page
from koordui.usage import api, views
from koordui.usage.demand import api as demand_api
from koordui.usage.demand import views as demand_views

cluster_pages = [
    path("usage/", views.usage, name="usage"),
    path("usage/statement/", views.statement, name="statement"),
    path("usage/prices/", views.price_list, name="prices"),
    path("quotas/<str:name>/usage/", views.quota_usage, name="quota-usage"),
    path("planning/right-sizing/", demand_views.ranking, name="right-sizing"),
    path("planning/right-sizing/<str:name>/", demand_views.proposal, name="right-sizing-proposal"),
    path(
        "planning/right-sizing/<str:name>/rebalance/",
        cluster_page()(demand_views.ProposedRebalanceView.as_view()),
        name="right-sizing-rebalance",
    ),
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
    path("right-sizing/", demand_api.RankingView.as_view(), name="api-right-sizing"),
    path("quotas/<str:name>/right-sizing/", demand_api.ProposalView.as_view(), name="api-quota-right-sizing"),
]
