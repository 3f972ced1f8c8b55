from koordui.cluster.sources import Source, register
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE

QUOTAS = register(Source("quotas", ELASTIC_QUOTA, required=True))
PROFILES = register(Source("quota-profiles", QUOTA_PROFILE))
