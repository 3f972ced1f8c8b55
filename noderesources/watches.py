from koordui.cluster.sources import Source, register
from noderesources.engine.records import DEVICE, NODE_METRIC, TOPOLOGY

METRICS = register(Source("nodemetrics", NODE_METRIC))
DEVICES = register(Source("devices", DEVICE))
TOPOLOGIES = register(Source("topologies", TOPOLOGY))

OVERDUE = "overdue-nodes"
"""Keys are the names of nodes whose metrics have grown too old."""
