{{- define "postbox.podMonitor" -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "postbox.metadata" (dict "root" . "labels" .Values.postbox.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "postbox.podLabels" . | nindent 6 }}
  # The value of this pod label becomes `job`, which the alerts select by.
  jobLabel: postbox
  podMetricsEndpoints:
    - port: postbox
      path: /metrics
      interval: {{ .Values.postbox.podMonitor.interval }}
{{- end -}}

{{/* The rules are narrowed to this release, so that two releases never both raise one alert. */}}
{{- define "postbox.prometheusRule" -}}
{{- $values := .Values.postbox.prometheusRule -}}
{{- $selector := printf "namespace=%q, job=%q" .Release.Namespace (include "postbox.name" .) -}}
{{- $source := .Subcharts.postbox.Files.Get "files/alerts.yaml" | replace `job=~".*postbox.*"` $selector | fromYaml -}}
{{- $group := first $source.groups -}}
{{- $unknown := $values.disabled -}}
{{- $rules := list -}}
{{- range $rule := $group.rules -}}
  {{- $unknown = without $unknown $rule.alert -}}
  {{- $_ := mergeOverwrite $rule.labels $values.alertLabels -}}
  {{- with $values.runbookUrl }}{{ $_ = set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) }}{{ end -}}
  {{- if not (has $rule.alert $values.disabled) }}{{ $rules = append $rules $rule }}{{ end -}}
{{- end -}}
{{- with $unknown }}{{ fail (printf "postbox.prometheusRule.disabled: there is no alert %s" (first .)) }}{{ end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "postbox.metadata" (dict "root" . "labels" $values.labels) | nindent 2 }}
spec:
  groups: {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end -}}

{{- define "postbox.dashboard" -}}
{{- $values := .Values.postbox.dashboard -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "postbox.metadata" (dict "root" . "suffix" "-grafana" "labels" $values.labels "annotations" $values.annotations) | nindent 2 }}
data:
  postbox.json: | {{- .Subcharts.postbox.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end -}}
