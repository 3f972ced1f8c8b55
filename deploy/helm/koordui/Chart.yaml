apiVersion: v2
name: koordui
description: Web console and REST API for Kubernetes clusters that run Koordinator
type: application
version: 0.1.0
appVersion: 0.1.0
