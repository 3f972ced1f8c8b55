"""The demo's generated past. It is worked out backwards from the cluster as koordui first sees it."""
