{{- if .Values.ingress.enabled }}
{{- $url := urlParse .Values.url }}
{{- $host := required "The Ingress needs url, such as https://ops.example.com/koordui." $url.hostname }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "koordui.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "koordui.labels" . | nindent 4 }}
  {{- /* Both NGINX controllers refuse a body over 1 MiB by default. koordui's own limit is 16 MiB. */}}
  {{- $bodySize := dict "nginx.ingress.kubernetes.io/proxy-body-size" "16m" "nginx.org/client-max-body-size" "16m" }}
  annotations: {{ mergeOverwrite $bodySize (.Values.ingress.annotations | default dict) | toJson }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if eq $url.scheme "https" }}
  tls:
    - hosts: [{{ quote $host }}]
      {{- with .Values.ingress.tlsSecretName }}
      secretName: {{ quote . }}
      {{- end }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: {{ trimSuffix "/" $url.path | default "/" | quote }}
            pathType: Prefix
            backend:
              service: {name: {{ include "koordui.name" . }}, port: {name: http}}
{{- end }}
