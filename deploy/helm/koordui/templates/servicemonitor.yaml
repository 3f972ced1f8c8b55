{{- $monitor := .Values.serviceMonitor | default dict }}
{{- if $monitor.enabled }}
{{- $secret := required "Set serviceMonitor.tokenSecretName to a Secret with a koordui API token." $monitor.tokenSecretName }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "koordui.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{ mergeOverwrite (include "koordui.labels" . | fromYaml) ($monitor.labels | default dict) | toJson }}
spec:
  selector:
    matchLabels: {{- include "koordui.selector" . | nindent 6 }}
  jobLabel: app.kubernetes.io/name
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitor.interval | default "60s" | quote }}
      {{- with $monitor.scrapeTimeout }}
      scrapeTimeout: {{ quote . }}
      {{- end }}
      # The series describe quotas and nodes, so their own labels must win over those of koordui's pod.
      honorLabels: true
      authorization:
        type: Bearer
        credentials: {name: {{ quote $secret }}, key: {{ $monitor.tokenSecretKey | default "token" | quote }}}
{{- end }}
