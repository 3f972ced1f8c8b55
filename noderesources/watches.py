"""The Koordinator objects that the watcher mirrors for this app."""

from koordui.cluster.sources import Source
from noderesources.engine.records import DEVICE, NODE_METRIC, TOPOLOGY

METRICS = Source("nodemetrics", NODE_METRIC)
DEVICES = Source("devices", DEVICE)
TOPOLOGIES = Source("topologies", TOPOLOGY)

OVERDUE = "overdue-nodes"
"""Keys are the names of nodes whose metrics have grown too old."""
