from django.urls import path

from noderesources.policies import api, pages

cluster_pages = [
    path("policies/", pages.policies, name="policies"),
    path("policies/<str:kind>/", pages.policy, name="policy"),
    path("policies/<str:kind>/history/", pages.history, name="policy-history"),
]
cluster_api = [
    path("node-policies/", api.PolicyList.as_view(), name="api-policies"),
    path("node-policies/<str:kind>/", api.PolicyDetail.as_view(), name="api-policy"),
    path("node-selector/", api.SelectorMatches.as_view(), name="api-node-selector"),
]
