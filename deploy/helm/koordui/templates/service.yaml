apiVersion: v1
kind: Service
metadata:
  name: {{ include "koordui.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "koordui.labels" . | nindent 4 }}
spec:
  {{- $service := .Values.service | default dict }}
  ipFamilyPolicy: {{ $service.ipFamilyPolicy | default "PreferDualStack" }}
  {{- with $service.ipFamilies }}
  ipFamilies: {{ toJson . }}
  {{- end }}
  selector: {{- include "koordui.selector" . | nindent 4 }}
    app.kubernetes.io/component: web
  ports:
    - {name: http, port: 80, targetPort: http}
