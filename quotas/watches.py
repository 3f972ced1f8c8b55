"""The objects that the watcher mirrors for this app."""

from koordui.cluster.watches import WatchedResource
from koordui.core.namespaces import NAMESPACE
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE

QUOTAS = WatchedResource("quotas", ELASTIC_QUOTA, required=True, urgent=True)
# The preview of a node policy reads these, because a profile's quota follows the allocatable of its nodes.
PROFILES = WatchedResource("quota-profiles", QUOTA_PROFILE)
# These are urgent so that a quota can be created in a new namespace right away.
NAMESPACES = WatchedResource("namespaces", NAMESPACE, optional=True, urgent=True)
