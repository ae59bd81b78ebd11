{{- if .Values.service.enabled }}
apiVersion: v1
kind: Service
metadata: {{- include "postbox.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector: {{- include "postbox.podLabels" . | nindent 4 }}
  ports:
    - name: postbox
      port: {{ .Values.postbox.http.listen | splitList ":" | last }}
    {{- range .Values.app.ports }}
    - name: {{ .name | default (printf "port-%d" (int .containerPort)) | quote }}
      port: {{ int .containerPort }}
      protocol: {{ .protocol | default "TCP" }}
    {{- end }}
{{- end }}
