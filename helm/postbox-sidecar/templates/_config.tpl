{{/* From values to postbox.toml, and to the volume that holds it beside the Secrets that it names. */}}

{{/*
Takes any value. Helm reads each number as a float, which toToml would write as one. JSON's strings, whole numbers
and booleans are also TOML's.
*/}}
{{- define "postbox.toml.value" -}}
{{- $items := list -}}
{{- if kindIs "map" . -}}
  {{- range $key, $value := . -}}
    {{- $items = append $items (printf "%s = %s" (include "postbox.toml.key" $key) (include "postbox.toml.value" $value)) -}}
  {{- end -}}
  {{- printf "{%s}" (join ", " $items) -}}
{{- else if kindIs "slice" . -}}
  {{- range . }}{{ $items = append $items (include "postbox.toml.value" .) }}{{ end -}}
  {{- printf "[%s]" (join ", " $items) -}}
{{- else -}}
  {{- toJson . -}}
{{- end -}}
{{- end -}}

{{- define "postbox.toml.key" -}}
{{- if regexMatch "^[A-Za-z0-9_-]+$" . }}{{ . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end -}}

{{/* Takes (list HEADER TABLE). */}}
{{- define "postbox.toml.section" }}
[{{ first . }}]
{{- range $key, $value := last . }}
{{ $key }} = {{ include "postbox.toml.value" $value }}
{{- end }}
{{ end -}}

{{/*
Takes (dict "table" MAP "prefix" TEXT "secrets" MAP), and changes both maps: each KEY_secret of the table becomes a
KEY_file, and `secrets` gains that file. postbox looks for a relative path beside its config.
*/}}
{{- define "postbox.secretsToFiles" -}}
{{- range $key := keys .table -}}
  {{- $value := get $.table $key -}}
  {{- if hasSuffix "_secret" $key -}}
    {{- $stem := trimSuffix "_secret" $key -}}
    {{- $_ := set $.secrets (print $.prefix $stem) $value -}}
    {{- $_ = set (unset $.table $key) (print $stem "_file") (print $.prefix $stem) -}}
  {{- else if kindIs "map" $value -}}
    {{- include "postbox.secretsToFiles" (dict "table" $value "prefix" (print $.prefix $key "-") "secrets" $.secrets) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (dict "root" . "sections" MAP). Gives JSON: `config` is the TOML, and `secrets` has each file's source. */}}
{{- define "postbox.files" -}}
{{- $values := .root.Values.postbox -}}
{{- if not (or $values.inboxes $values.outboxes) -}}
  {{- fail "postbox has nothing to do: add postbox.inboxes.NAME or postbox.outboxes.NAME" -}}
{{- end -}}
{{- $sections := deepCopy .sections -}}
{{- $secrets := dict -}}
{{- include "postbox.secretsToFiles" (dict "table" $sections "prefix" "" "secrets" $secrets) -}}
{{- $config := "" -}}
{{- range $name, $table := $sections -}}
  {{- if and (has $name (list "database" "broker")) (not (or $table.url $table.url_file)) -}}
    {{- fail (printf "postbox.%s needs a url_secret or a url" $name) -}}
  {{- end -}}
  {{- if $table }}{{ $config = print $config (include "postbox.toml.section" (list $name $table)) }}{{ end -}}
{{- end -}}
{{- range $side, $tables := dict "inbox" $values.inboxes "outbox" $values.outboxes -}}
  {{- range $name, $table := $tables -}}
    {{- $header := printf "%s.%s" $side (include "postbox.toml.key" $name) -}}
    {{- $config = print $config (include "postbox.toml.section" (list $header $table)) -}}
  {{- end -}}
{{- end -}}
{{- dict "config" (trim $config) "secrets" $secrets | toJson -}}
{{- end -}}

{{- define "postbox.sidecarFiles" -}}
{{- $sections := pick .Values.postbox "database" "broker" "http" "admin" "log" "shutdown" | deepCopy -}}
{{- if and .Values.postbox.migration.enabled (not (hasKey $sections.database "migrate")) -}}
  {{- $_ := set $sections.database "migrate" false -}}
{{- end -}}
{{- if hasPrefix "sqlite:" (toString $sections.database.url) -}}
  {{- if .Values.postbox.migration.enabled -}}
    {{- fail "postbox.migration is not for SQLite: the Job has no access to the file, so the sidecar migrates it" -}}
  {{- else if not .Values.postbox.volumeMounts -}}
    {{- fail "SQLite needs postbox.volumeMounts, with the volume that holds the application's file" -}}
  {{- end -}}
{{- end -}}
{{- $admin := $sections.admin -}}
{{- $exposed := and $admin.listen (not (regexMatch `^(127\.|localhost:|\[::1\])` $admin.listen)) -}}
{{- if and $exposed (dig "enabled" true $admin) (not $admin.token_secret) -}}
  {{- fail "postbox.admin.listen is off loopback, so it needs postbox.admin.token_secret" -}}
{{- end -}}
{{- include "postbox.files" (dict "root" . "sections" $sections) -}}
{{- end -}}

{{/* Takes (dict "root" . "files" FILES), and what postbox.metadata takes. */}}
{{- define "postbox.configMapOf" -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "postbox.metadata" . | nindent 2 }}
data:
  postbox.toml: | {{- (fromJson .files).config | nindent 4 }}
{{- end -}}

{{/* Takes (dict "configMap" NAME "files" FILES). It is mounted whole: with subPath, a rotated Secret would not show. */}}
{{- define "postbox.volumeOf" -}}
- name: postbox
  projected:
    sources:
      - configMap: {name: {{ .configMap | quote }}}
      {{- range $path, $secret := (fromJson .files).secrets }}
      - secret:
          name: {{ $secret.name | quote }}
          items: [{key: {{ $secret.key | quote }}, path: {{ $path }}}]
      {{- end }}
{{- end -}}
