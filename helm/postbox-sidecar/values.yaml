# These values go under `postbox:` in your chart. docs/deployment.md is the manual.
#
# database, broker, http, admin, log, shutdown, inboxes and outboxes have the keys of postbox's config file, except
# that each KEY_file is KEY_secret: {name: ..., key: ...}, one key of an existing Secret.

image:
  repository: ""  # required: where you pushed the image that the Dockerfile builds
  tag: ""         # by default the chart's appVersion
  digest: ""      # wins over the tag
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

# url_secret, or a url without a password. Optional: password_secret, tls: {ca_secret, cert_secret, key_secret},
# and for the database migrate and connections. The database's URL starts with postgres://, mysql:// or sqlite://.
database: {}
broker: {}

http:
  listen: 0.0.0.0:9464  # "[::]:9464" in an IPv6 cluster
admin: {}
log: {}
shutdown: {}

# By name. `NAME: {}` has all the defaults.
inboxes: {}
outboxes: {}

# Of the ConfigMap and the other objects, and the `job` label. By default RELEASE-CHART-postbox, without repeats.
name: ""

# For ${NAME} in the config. A container's env list.
env: []

# For SQLite: the pod's volume with the application's file, mounted as a whole directory. A container's volumeMounts.
volumeMounts: []

resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 512Mi}

securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

# A Job that runs `postbox migrate` before each install and upgrade. With it, database.migrate defaults to false.
# Not for SQLite.
migration:
  enabled: false
  database: {}      # another login, such as the schema's owner. By default the sidecar's
  grant: []         # the application's roles
  grantSidecar: []  # the sidecar's roles
  activeDeadlineSeconds: 240
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []

podMonitor:
  enabled: false
  labels: {}        # what your Prometheus selects monitors by
  interval: 30s

prometheusRule:
  enabled: false
  labels: {}        # what your Prometheus selects rules by
  alertLabels: {}   # added to each alert
  disabled: []      # names of alerts to leave out
  runbookUrl: ""    # where your team reads docs/alerts.md

# One for each Grafana is enough: it shows every service.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
