"""The Koordinator objects that the watcher mirrors for this app."""

from koordui.cluster.watches import WatchedResource
from noderesources.engine.records import DEVICE, NODE_METRIC, TOPOLOGY

METRICS = WatchedResource("nodemetrics", NODE_METRIC)
DEVICES = WatchedResource("devices", DEVICE)
TOPOLOGIES = WatchedResource("topologies", TOPOLOGY)

OVERDUE = "overdue-nodes"
"""Keys are the names of nodes whose metrics have grown too old."""
