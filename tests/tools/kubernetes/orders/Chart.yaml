apiVersion: v2
name: orders
description: A team's own chart, with the lines that docs/deployment.md tells it to add
version: 1.0.0
dependencies:
  - name: postbox-sidecar
    alias: postbox
    version: 0.1.0
    repository: file://../postbox-sidecar
