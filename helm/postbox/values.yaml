# Required: image.repository, database, broker, and an inbox or an outbox. ../postbox-sidecar/values.yaml has them all.
postbox: {}

replicas: 1
strategy: {}  # {type: Recreate} for SQLite, whose file only one node may have open

# Your application's container, with any of a container's fields. With an image, postbox is its sidecar.
app:
  name: app
  image: ""
  securityContext:
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}

# For postbox's port, where applications in other pods call /inboxes/NAME/wait, and for the app's ports.
service:
  enabled: false

# The app stops first. postbox then needs up to 9 seconds plus shutdown.drain.
terminationGracePeriodSeconds: 45

podAnnotations: {}
podLabels: {}
podSecurityContext: {}
serviceAccountName: ""
automountServiceAccountToken: false
priorityClassName: ""
nodeSelector: {}
affinity: {}
tolerations: []
topologySpreadConstraints: []
volumes: []
