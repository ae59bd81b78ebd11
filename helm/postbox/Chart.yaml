apiVersion: v2
type: application
name: postbox
description: A transactional inbox and outbox between RabbitMQ and your database, alone or beside your application
version: 0.1.0
appVersion: 0.1.0
dependencies:
  # charts/postbox-sidecar is a link to it, so a clone needs no `helm dependency build`.
  - name: postbox-sidecar
    alias: postbox
    version: 0.1.0
    repository: file://../postbox-sidecar
