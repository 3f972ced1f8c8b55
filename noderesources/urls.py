from noderesources.policies import urls as policies

cluster_pages = [*policies.cluster_pages]
cluster_api = [*policies.cluster_api]
