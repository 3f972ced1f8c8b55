from koordui.cluster.watches import WatchedResource, register
from koordui.core.namespaces import NAMESPACE
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE

QUOTAS = register(WatchedResource("quotas", ELASTIC_QUOTA, required=True))
PROFILES = register(WatchedResource("quota-profiles", QUOTA_PROFILE))
# With an observer, each event is stored at once, so that a new namespace can take a quota right away.
NAMESPACES = register(WatchedResource("namespaces", NAMESPACE, optional=True, observer=lambda *event: False))
