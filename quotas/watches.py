"""The objects that the watcher mirrors for this app."""

from koordui.cluster.watches import WatchedResource
from koordui.core.namespaces import NAMESPACE
from quotas.engine.admission_inputs import COLOCATION_PROFILE, PRIORITY_CLASS
from quotas.engine.gangs import POD_GROUP
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE

QUOTAS = WatchedResource("quotas", ELASTIC_QUOTA, required=True, urgent=True)
# The preview of a node policy reads these, because a profile's quota follows the allocatable of its nodes.
PROFILES = WatchedResource("quota-profiles", QUOTA_PROFILE)
# These are urgent so that a quota can be created in a new namespace right away.
NAMESPACES = WatchedResource("namespaces", NAMESPACE, optional=True, urgent=True)
# An installation that was upgraded may lack the permissions for these. Its answers then say what is not checked.
POD_GROUPS = WatchedResource("podgroups", POD_GROUP, optional=True)
COLOCATION_PROFILES = WatchedResource("colocation-profiles", COLOCATION_PROFILE, optional=True)
PRIORITY_CLASSES = WatchedResource("priorityclasses", PRIORITY_CLASS, optional=True)

STARTS = "starts"
"""The name of the reconciler that finds out whether pending workloads start."""
PENDING_WORKLOADS = "pending-workloads"
"""The work queue's topic for a change to pending pods, or to the limits and usage of their quotas."""
QUOTA_RESULTS = "quota-results"
"""The topic for a quota check that has a new result. It never waits, since the row's start now contradicts it."""
STARTS_RECHECK = "starts-recheck"
"""The topic for what seldom decides whether pods start: other quotas, and the passing of time."""
