"""The demo's generated cluster, and the simulator that plays its scheduler, Job controller, kubelets and koordlets."""
