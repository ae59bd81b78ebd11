{{/* Another login takes only the CA from the sidecar's: a password_file would win over the password in its URL. */}}
{{- define "postbox.migrationFiles" -}}
{{- $database := .Values.postbox.database -}}
{{- with .Values.postbox.migration.database -}}
  {{- $inherited := dict -}}
  {{- with dig "tls" "ca_secret" nil $database }}{{ $inherited = dict "tls" (dict "ca_secret" .) }}{{ end -}}
  {{- $database = mergeOverwrite (deepCopy $inherited) . -}}
{{- end -}}
{{- include "postbox.files" (dict "root" . "sections" (dict "database" $database)) -}}
{{- end -}}

{{/* A hook runs before the release's own ConfigMap exists or is updated, so the Job brings its own. */}}
{{- define "postbox.migration" -}}
{{- $migration := .Values.postbox.migration -}}
{{- $files := include "postbox.migrationFiles" . -}}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" -}}
{{- $earlier := merge (dict "helm.sh/hook-weight" "-1") $hook -}}
{{ include "postbox.configMapOf" (dict "root" . "suffix" "-migrate" "annotations" $earlier "files" $files) }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "postbox.metadata" (dict "root" . "suffix" "-migrate" "annotations" $hook) | nindent 2 }}
spec:
  backoffLimit: 4
  activeDeadlineSeconds: {{ int64 $migration.activeDeadlineSeconds }}
  template:
    metadata:
      labels: {{- merge (dict "app.kubernetes.io/name" "postbox-migrate") $migration.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml $migration.podAnnotations | nindent 8 }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      imagePullSecrets: {{ include "postbox.imagePullSecrets" . }}
      nodeSelector: {{- toYaml $migration.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $migration.tolerations | nindent 8 }}
      containers:
        - {{ include "postbox.containerBase" . | indent 10 | trim }}
          volumeMounts:
            - {{ include "postbox.configMount" . }}
          args:
            - migrate
            {{- range $migration.grant }}
            - {{ print "--grant=" . | quote }}
            {{- end }}
            {{- range $migration.grantSidecar }}
            - {{ print "--grant-sidecar=" . | quote }}
            {{- end }}
      volumes: {{- include "postbox.volumeOf" (dict "configMap" (print (include "postbox.name" .) "-migrate") "files" $files) | nindent 8 }}
{{- end -}}
