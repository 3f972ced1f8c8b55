"""The Koordinator objects that the watcher mirrors for this app."""

from koordui.cluster.watches import WatchedResource
from noderesources.engine.records import DEVICE, NODE_METRIC, TOPOLOGY
from noderesources.engine.scheduling.reservations import RESERVATION_KIND

METRICS = WatchedResource("nodemetrics", NODE_METRIC)
DEVICES = WatchedResource("devices", DEVICE)
TOPOLOGIES = WatchedResource("topologies", TOPOLOGY)
RESERVATIONS = WatchedResource("reservations", RESERVATION_KIND, optional=True)

STALE_METRICS = "overdue-nodes"
"""The work queue's topic for nodes whose metrics have become too old. Its keys are node names."""
NODE_INFOS = "node-infos"
"""The topic for a change to any node's stored `NodeInfo` while pods are pending."""
NODE_LOADS = "node-loads"
"""It takes the place of `NODE_INFOS` if only metrics changed."""
