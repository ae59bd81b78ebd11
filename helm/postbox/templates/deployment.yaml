apiVersion: apps/v1
kind: Deployment
metadata: {{- include "postbox.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ int64 .Values.replicas }}
  {{- with .Values.strategy }}
  strategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "postbox.podLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "postbox.podLabels" . | fromYaml) .Values.podLabels (include "postbox.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations: {{- merge (include "postbox.podAnnotations" . | fromYaml) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ int64 .Values.terminationGracePeriodSeconds }}
      automountServiceAccountToken: {{ .Values.automountServiceAccountToken }}
      imagePullSecrets: {{ include "postbox.imagePullSecrets" . }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key, $value := pick .Values "serviceAccountName" "priorityClassName" "nodeSelector" "affinity" "tolerations" "topologySpreadConstraints" }}
      {{- with $value }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- if .Values.app.image }}
      initContainers: {{- include "postbox.sidecar" . | nindent 8 }}
      containers: {{- list .Values.app | toYaml | nindent 8 }}
      {{- else }}
      containers: {{- include "postbox.container" . | nindent 8 }}
      {{- end }}
      volumes:
        {{- include "postbox.volumes" . | nindent 8 }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
