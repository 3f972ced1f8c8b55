from django.urls import path

from noderesources import api
from noderesources.pages import capacity, gpus, node
from noderesources.policies import urls as policies

cluster_pages = [
    path("nodes/", capacity.nodes, name="nodes"),
    path("nodes/<str:name>/", node.node, name="node"),
    path("gpus/", gpus.gpus, name="gpus"),
    *policies.cluster_pages,
]
cluster_api = [
    path("nodes/", api.Nodes.as_view(), name="api-nodes"),
    path("nodes.csv", api.NodesCsv.as_view(), name="api-nodes-csv"),
    path("nodes/<str:name>/", api.NodeDetail.as_view(), name="api-node"),
    path("capacity/", api.Capacity.as_view(), name="api-capacity"),
    path("gpus/", api.Gpus.as_view(), name="api-gpus"),
    path("gpu-models/", api.GpuModels.as_view(), name="api-gpu-models"),
    *policies.cluster_api,
]
