apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  selector:
    matchLabels:
      app: orders
  template:
    metadata:
      labels:
        app: orders
        {{- include "postbox.podLabels" . | nindent 8 }}
      annotations:
        {{- include "postbox.podAnnotations" . | nindent 8 }}
    spec:
      initContainers:
        {{- include "postbox.sidecar" . | nindent 8 }}
      volumes:
        {{- include "postbox.volumes" . | nindent 8 }}
      containers:
        - name: orders
          image: orders:1.0.0
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
