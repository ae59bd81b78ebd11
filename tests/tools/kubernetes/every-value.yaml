# Every key of postbox's config, and every optional object.
postbox:
  image: {repository: postbox, pullSecrets: [registry]}
  database:
    url_secret: {name: database, key: url}
    password_secret: {name: database, key: password}
    tls:
      ca_secret: {name: database-tls, key: ca.crt}
      cert_secret: {name: database-tls, key: tls.crt}
      key_secret: {name: database-tls, key: tls.key}
    connections: 2
  broker:
    url: ["amqps://orders@rabbit-0", "amqps://orders@rabbit-1"]
    password_secret: {name: broker, key: password}
    tls:
      ca_secret: {name: broker-tls, key: ca.crt}
  http: {listen: "[::]:9000", stalled_after: 2m}
  admin:
    enabled: true
    listen: 0.0.0.0:9001
    token_secret: {name: admin, key: token}
  log: {format: json, level: debug}
  shutdown: {drain: 2s}
  env: [{name: QUEUE, value: reservations}]
  inboxes:
    stock.reservations:
      queue: ${QUEUE}
      message_id: ["header:eventId", "property:message_id"]
      tenant: header:tenantId
      source: header:source
      revision: header:revision
      ordering_key: json:/sku
      message_type: routing_key
      fingerprint: [json:/sku, json:/units]
      senders: {"scanner \"eu\" <é>": [acme, globex], 'domain\user': "*"}
      on_conflict: dead_letter
      on_dead: continue
      retry: {max_attempts: 1000000, first: 500ms, max: 1h 30m}
      claim_timeout: 1m
      keep_payloads: 0s
      keep_ids: 30d
      max_pending: 9007199254740991
      max_size: 16MiB
      prefetch: 65535
      declare:
        type: classic
        bindings: [{exchange: "${QUEUE}", routing_key: "#", exchange_type: topic}]
        arguments: {x-max-length-bytes: 10000000000, x-overflow: reject-publish, x-single-active-consumer: true}
  outboxes:
    events:
      exchange: ${QUEUE}
      routing_key: stock.changed
      retry: {max_attempts: 3}
      declare: {type: topic}
  migration:
    enabled: true
    database:
      url_secret: {name: owner, key: url}
    grant: [orders]
    grantSidecar: [orders_postbox]
    podLabels: {team: stock}
    nodeSelector: {pool: general}
  podMonitor: {enabled: true, labels: {release: prometheus}}
  prometheusRule:
    enabled: true
    labels: {release: prometheus}
    alertLabels: {team: stock}
    disabled: [PostboxPaused]
    runbookUrl: https://wiki.example/postbox/alerts
  dashboard: {enabled: true}
