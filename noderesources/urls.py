from django.urls import path

from noderesources.api import views
from noderesources.views import capacity, editors, gpus, node, policies

cluster_pages = [
    path("nodes/", capacity.capacity, name="nodes"),
    path("nodes/<str:name>/", node.node, name="node"),
    path("gpus/", gpus.gpus, name="gpus"),
    path("policies/", policies.policies, name="policies"),
    path("policies/<str:kind>/", editors.policy, name="policy"),
    path("policies/<str:kind>/history/", policies.history, name="policy-history"),
]
cluster_api = [
    path("nodes/", views.NodeListView.as_view(), name="api-nodes"),
    path("nodes.csv", views.NodeCsvView.as_view(), name="api-nodes-csv"),
    path("nodes/<str:name>/", views.NodeDetailView.as_view(), name="api-node"),
    path("capacity/", views.CapacityView.as_view(), name="api-capacity"),
    path("gpus/", views.GpuListView.as_view(), name="api-gpus"),
    path("gpu-models/", views.GpuModelListView.as_view(), name="api-gpu-models"),
    path("node-policies/", views.PolicyListView.as_view(), name="api-policies"),
    path("node-policies/<str:kind>/", views.PolicyDetailView.as_view(), name="api-policy"),
    path("node-selector/", views.SelectorMatchesView.as_view(), name="api-node-selector"),
]
