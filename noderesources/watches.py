"""The Koordinator objects that the watcher mirrors for this app."""

from koordui.cluster.watches import WatchedResource
from noderesources.engine.records import DEVICE, NODE_METRIC, TOPOLOGY

METRICS = WatchedResource("nodemetrics", NODE_METRIC)
DEVICES = WatchedResource("devices", DEVICE)
TOPOLOGIES = WatchedResource("topologies", TOPOLOGY)

STALE_METRICS = "overdue-nodes"
"""The work queue's topic for nodes whose metrics have become too old. Its keys are node names."""
