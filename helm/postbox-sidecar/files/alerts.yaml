# docs/alerts.md says what to do about each. A service is one (namespace, job): the replicas on one database.
#
# The chart replaces the job selector with the release's own, so write it the same way everywhere.
# A backlog comes from one replica and is absent while that duty changes hands. last_over_time bridges the gap, which
# would otherwise start `for` again.
groups:
  - name: postbox
    rules:
      - alert: PostboxDown
        expr: max by (namespace, job) (up{job=~".*postbox.*"}) == 0 or absent(up{job=~".*postbox.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No postbox of {{ $labels.job }} answers.

      - alert: PostboxDatabaseUnreachable
        expr: max by (namespace, job) (postbox_connection_up{job=~".*postbox.*", connection="database"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No postbox of {{ $labels.job }} can use the database.

      - alert: PostboxBrokerUnreachable
        expr: |
          min by (namespace, job) (
            max by (namespace, job, connection) (postbox_connection_up{job=~".*postbox.*", connection!="database"})
          ) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No postbox of {{ $labels.job }} can use the broker.

      - alert: PostboxInboxStopped
        expr: |
          max by (namespace, job, inbox) (postbox_inbox_active{job=~".*postbox.*"}) == 0
          and min by (namespace, job, inbox) (postbox_inbox_healthy{job=~".*postbox.*"}) == 0
          unless max by (namespace, job, inbox) (last_over_time(postbox_inbox_full{job=~".*postbox.*"}[2m])) == 1
          unless on (namespace, job)
            max by (namespace, job, connection) (postbox_connection_up{job=~".*postbox.*", connection!="publisher"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No postbox of {{ $labels.job }} consumes for the inbox {{ $labels.inbox }}.

      - alert: PostboxOutboxStopped
        expr: |
          max by (namespace, job, outbox) (postbox_outbox_active{job=~".*postbox.*"}) == 0
          and min by (namespace, job, outbox) (postbox_outbox_healthy{job=~".*postbox.*"}) == 0
          unless on (namespace, job)
            max by (namespace, job, connection) (postbox_connection_up{job=~".*postbox.*", connection!="consumer"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No postbox of {{ $labels.job }} publishes for the outbox {{ $labels.outbox }}.

      - alert: PostboxInboxBehind
        expr: |
          max by (namespace, job, inbox) (last_over_time(postbox_inbox_oldest_due_age_seconds{job=~".*postbox.*"}[2m])) > 600
          unless max by (namespace, job, inbox) (postbox_inbox_paused{job=~".*postbox.*"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The application of {{ $labels.job }} is more than 10 minutes behind the inbox {{ $labels.inbox }}.

      - alert: PostboxOutboxBehind
        expr: |
          max by (namespace, job, outbox) (last_over_time(postbox_outbox_oldest_due_age_seconds{job=~".*postbox.*"}[2m])) > 300
          and max by (namespace, job, outbox) (postbox_outbox_active{job=~".*postbox.*"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The outbox {{ $labels.outbox }} of {{ $labels.job }} is more than 5 minutes behind.

      # By default one message has 15 attempts, so one message alone cannot raise these two.
      - alert: PostboxInboxFailing
        expr: |
          sum by (namespace, job, inbox) (increase(postbox_inbox_messages_total{job=~".*postbox.*", outcome=~"retried|dead"}[10m]))
          > 20 + sum by (namespace, job, inbox) (increase(postbox_inbox_messages_total{job=~".*postbox.*", outcome="done"}[10m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Most attempts at the inbox {{ $labels.inbox }} of {{ $labels.job }} fail.

      - alert: PostboxOutboxFailing
        expr: |
          sum by (namespace, job, outbox) (increase(postbox_outbox_messages_total{job=~".*postbox.*", outcome=~"retried|dead"}[10m]))
          > 20 + sum by (namespace, job, outbox) (increase(postbox_outbox_messages_total{job=~".*postbox.*", outcome="published"}[10m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Most publishes from the outbox {{ $labels.outbox }} of {{ $labels.job }} fail.

      - alert: PostboxInboxFull
        expr: max by (namespace, job, inbox) (max_over_time(postbox_inbox_full{job=~".*postbox.*"}[2m])) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The inbox {{ $labels.inbox }} of {{ $labels.job }} is at max_pending.

      - alert: PostboxInboxDead
        expr: max by (namespace, job, inbox) (last_over_time(postbox_inbox_dead_messages{job=~".*postbox.*"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The inbox {{ $labels.inbox }} of {{ $labels.job }} has dead messages.

      - alert: PostboxOutboxDead
        expr: max by (namespace, job, outbox) (last_over_time(postbox_outbox_dead_messages{job=~".*postbox.*"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The outbox {{ $labels.outbox }} of {{ $labels.job }} has dead messages.

      - alert: PostboxQuarantine
        expr: max by (namespace, job, inbox) (last_over_time(postbox_inbox_quarantined_messages{job=~".*postbox.*"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The inbox {{ $labels.inbox }} of {{ $labels.job }} has messages in quarantine.

      - alert: PostboxUnserved
        expr: max by (namespace, job) (last_over_time(postbox_unserved_messages{job=~".*postbox.*"}[2m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The database of {{ $labels.job }} has messages in an outbox that no postbox serves.

      - alert: PostboxPaused
        expr: |
          max by (namespace, job, inbox) (postbox_inbox_paused{job=~".*postbox.*"}) == 1
          or max by (namespace, job, outbox) (postbox_outbox_paused{job=~".*postbox.*"}) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.inbox $labels.outbox }} of {{ $labels.job }} has been paused for an hour.'

      - alert: PostboxReplicaUnwell
        expr: |
          max by (namespace, job, instance) (
            (up{job=~".*postbox.*"} == 0 and on (namespace, job) up{job=~".*postbox.*"} == 1)
            or (
              postbox_connection_up{job=~".*postbox.*"} == 0
              and on (namespace, job, connection) postbox_connection_up{job=~".*postbox.*"} == 1
            )
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The postbox at {{ $labels.instance }} of {{ $labels.job }} is down or cut off, and others work.
