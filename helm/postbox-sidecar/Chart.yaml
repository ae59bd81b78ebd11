apiVersion: v2
type: library
name: postbox-sidecar
description: Adds postbox to your own workload as a native sidecar
version: 0.1.0
appVersion: 0.1.0
