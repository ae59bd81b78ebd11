{{/* The parts of a pod template. */}}

{{/* For initContainers. */}}
{{- define "postbox.sidecar" -}}
{{- if semverCompare "<1.29.0-0" .Capabilities.KubeVersion.Version -}}
{{- fail (printf "a native sidecar needs Kubernetes 1.29, and this is %s: list postbox.container under containers instead" .Capabilities.KubeVersion.Version) -}}
{{- end -}}
{{ include "postbox.container" . }}
  restartPolicy: Always
{{- end -}}

{{/*
For containers. It has no readiness probe, because a sidecar's readiness is its pod's, and /readyz never goes back
once the startup probe has seen it pass.
*/}}
{{- define "postbox.container" -}}
- {{ include "postbox.containerBase" . | indent 2 | trim }}
  args: [run]
  volumeMounts:
    - {{ include "postbox.configMount" . }}
    {{- with .Values.postbox.volumeMounts }}{{ toYaml . | nindent 4 }}{{ end }}
  ports:
    - name: postbox
      containerPort: {{ .Values.postbox.http.listen | splitList ":" | last }}
  startupProbe:
    httpGet: {path: /readyz, port: postbox}
    periodSeconds: 1
    failureThreshold: 60
  livenessProbe:
    httpGet: {path: /livez, port: postbox}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 3
{{- end -}}

{{/* For volumes. */}}
{{- define "postbox.volumes" -}}
{{- include "postbox.volumeOf" (dict "configMap" (include "postbox.name" .) "files" (include "postbox.sidecarFiles" .)) -}}
{{- end -}}

{{/* postbox reads its config once, so a changed one has to replace the pods. */}}
{{- define "postbox.podAnnotations" -}}
checksum/postbox: {{ (include "postbox.sidecarFiles" . | fromJson).config | sha256sum | quote }}
{{- end -}}

{{/* The PodMonitor selects by this. */}}
{{- define "postbox.podLabels" -}}
postbox: {{ include "postbox.name" . | quote }}
{{- end -}}

{{- define "postbox.configMount" -}}
{name: postbox, mountPath: /etc/postbox, readOnly: true}
{{- end -}}

{{/* What the sidecar and the migration share. */}}
{{- define "postbox.containerBase" -}}
{{- $values := .Values.postbox -}}
{{- $image := $values.image -}}
{{- $repository := required "postbox.image.repository is required: build the Dockerfile and push the image to your registry" $image.repository -}}
name: postbox
{{- if $image.digest }}
image: {{ printf "%s@%s" $repository $image.digest | quote }}
{{- else }}
image: {{ printf "%s:%s" $repository ($image.tag | default .Subcharts.postbox.Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
env: {{- prepend $values.env (dict "name" "POSTBOX_CONFIG" "value" "/etc/postbox/postbox.toml") | toYaml | nindent 2 }}
resources: {{- toYaml $values.resources | nindent 2 }}
securityContext: {{- toYaml $values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{/* A list for imagePullSecrets. */}}
{{- define "postbox.imagePullSecrets" -}}
{{- $secrets := list -}}
{{- range .Values.postbox.image.pullSecrets }}{{ $secrets = append $secrets (dict "name" .) }}{{ end -}}
{{- toJson $secrets -}}
{{- end -}}
