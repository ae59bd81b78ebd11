{{/* Each template here takes the root context of the chart that includes it, unless it says otherwise. */}}

{{/* At most 55 characters, which leaves room for a suffix. */}}
{{- define "postbox.name" -}}
{{- if not .Subcharts.postbox -}}
{{- fail "give the postbox-sidecar dependency `alias: postbox` in Chart.yaml" -}}
{{- end -}}
{{- $name := .Release.Name -}}
{{- range list .Chart.Name "postbox" -}}
{{- if not (contains . $name) }}{{ $name = printf "%s-%s" $name . }}{{ end -}}
{{- end -}}
{{- if gt (len $name) 55 -}}
{{- $name = printf "%s-%s" (trunc 46 $name | trimAll "-.") (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- .Values.postbox.name | default $name -}}
{{- end -}}

{{- define "postbox.labels" -}}
app.kubernetes.io/name: postbox
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes (dict "root" . "suffix" TEXT "labels" MAP "annotations" MAP). Only root is required. */}}
{{- define "postbox.metadata" -}}
name: {{ print (include "postbox.name" .root) (.suffix | default "") | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- merge dict (.labels | default dict) (include "postbox.labels" .root | fromYaml) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}
