{{/* Everything outside the pod: the ConfigMap, and whatever else the values enable. */}}
{{- define "postbox.objects" -}}
{{ include "postbox.configMapOf" (dict "root" . "files" (include "postbox.sidecarFiles" .)) }}
{{- range list "migration" "podMonitor" "prometheusRule" "dashboard" }}
{{- if (get $.Values.postbox .).enabled }}
---
{{ include (print "postbox." .) $ }}
{{- end }}
{{- end }}
{{- end -}}
