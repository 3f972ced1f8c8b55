"""Keeps the rows of nodes current and, in control mode, writes the results to the cluster."""
