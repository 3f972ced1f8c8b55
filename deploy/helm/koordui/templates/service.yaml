apiVersion: v1
kind: Service
metadata:
  name: {{ include "koordui.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "koordui.labels" . | nindent 4 }}
spec:
  selector: {{- include "koordui.selector" . | nindent 4 }}
    app.kubernetes.io/component: web
  ports:
    - {name: http, port: 80, targetPort: http}
