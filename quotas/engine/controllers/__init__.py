"""The pods that the controller of each kind of workload creates."""
