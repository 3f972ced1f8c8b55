from koordui.cluster.sources import Source, register
from koordui.core.namespaces import NAMESPACE
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE

QUOTAS = register(Source("quotas", ELASTIC_QUOTA, required=True))
PROFILES = register(Source("quota-profiles", QUOTA_PROFILE))
# With an observer, each event is stored at once, so that a new namespace can take a quota right away.
NAMESPACES = register(Source("namespaces", NAMESPACE, optional=True, observer=lambda *event: False))
