apiVersion: v2
name: policies
description: A chart for tests. Like Koordinator's, it contains the policy ConfigMap.
version: 1.0.0
