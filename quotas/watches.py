from koordui.cluster.watches import WatchedResource
from koordui.core.namespaces import NAMESPACE
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE

QUOTAS = WatchedResource("quotas", ELASTIC_QUOTA, required=True, urgent=True)
PROFILES = WatchedResource("quota-profiles", QUOTA_PROFILE)
# It is urgent so that a new namespace can take a quota right away.
NAMESPACES = WatchedResource("namespaces", NAMESPACE, optional=True, urgent=True)
