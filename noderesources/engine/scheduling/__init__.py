"""Whether a pod fits a node, as koord-scheduler's Filter plug-ins decide it."""
