from django.urls import path

from noderesources.api import views
from noderesources.policies import urls as policies
from noderesources.views import capacity, gpus, node

cluster_pages = [
    path("nodes/", capacity.nodes, name="nodes"),
    path("nodes/<str:name>/", node.node, name="node"),
    path("gpus/", gpus.gpus, name="gpus"),
    *policies.cluster_pages,
]
cluster_api = [
    path("nodes/", views.Nodes.as_view(), name="api-nodes"),
    path("nodes.csv", views.NodesCsv.as_view(), name="api-nodes-csv"),
    path("nodes/<str:name>/", views.NodeDetail.as_view(), name="api-node"),
    path("capacity/", views.Capacity.as_view(), name="api-capacity"),
    path("gpus/", views.Gpus.as_view(), name="api-gpus"),
    path("gpu-models/", views.GpuModels.as_view(), name="api-gpu-models"),
    *policies.cluster_api,
]
