"""The demo's generated cluster, and the simulator that plays its kubelets and koordlets."""
