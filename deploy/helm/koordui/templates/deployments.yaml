{{- range $process, $own := .Values.processes }}
{{- $probe := dict "exec" (dict "command" (list "koordui" "health" $process)) }}
{{- $live := $probe }}
{{- if eq $process "web" }}
{{- $probe = dict "httpGet" (dict "path" "/healthz" "port" "http" "httpHeaders" (list (dict "name" "Host" "value" "localhost"))) }}
{{- /* /healthz also fails while the database is down, which a restart would not fix. */}}
{{- $live = dict "tcpSocket" (dict "port" "http") }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "koordui.name" $ }}-{{ $process }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "koordui.labels" $ | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  selector:
    matchLabels: {{- include "koordui.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $process }}
  template:
    metadata:
      labels: {{- include "koordui.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $process }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "koordui.name" $ }}
      # Only these three call the API server.
      automountServiceAccountToken: {{ has $process (list "watcher" "apply" "control") }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      {{- /* No user is named, so that OpenShift can choose one. Elsewhere the image's own applies. */}}
      {{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
      securityContext: {{ mergeOverwrite $restricted ($.Values.podSecurityContext | default dict) | toJson }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range $.Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
      initContainers:
        - name: migrate
          command: [koordui, migrate]
          resources: {{ toJson $own.resources }}
          {{- include "koordui.container" $ | nindent 10 }}
      containers:
        - name: {{ $process }}
          {{- if eq $process "web" }}
          command: [koordui, run, web, --listen, "*:8000"]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe: {{ merge (dict "periodSeconds" 5 "timeoutSeconds" 5) $probe | toJson }}
          {{- else }}
          command: [koordui, run, {{ $process }}]
          {{- end }}
          startupProbe: {{ merge (dict "periodSeconds" 5 "timeoutSeconds" 10 "failureThreshold" 36) $probe | toJson }}
          livenessProbe: {{ merge (dict "periodSeconds" 30 "timeoutSeconds" 10) $live | toJson }}
          resources: {{ toJson $own.resources }}
          {{- include "koordui.container" $ | nindent 10 }}
{{- end }}
