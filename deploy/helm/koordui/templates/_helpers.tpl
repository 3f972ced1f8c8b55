{{- define "koordui.name" -}}
{{- ternary .Release.Name (printf "%s-koordui" .Release.Name) (contains "koordui" .Release.Name) | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "koordui.selector" -}}
app.kubernetes.io/name: koordui
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "koordui.labels" -}}
{{ include "koordui.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* What the migration and every process have in common. */}}
{{- define "koordui.container" -}}
{{- $image := required "Set image.repository to where you pushed the image." .Values.image.repository -}}
{{- $settings := .Values.settings | default dict -}}
{{- $extraNames := list -}}
{{- range .Values.extraEnv }}{{ $extraNames = append $extraNames .name }}{{ end -}}
{{- $given := concat $extraNames (keys $settings) -}}
{{- if not (or .Values.secretName .Values.extraEnvFrom (has "DATABASE_URL" $given) (has "DATABASE_URL_FILE" $given)) -}}
{{- fail "Set secretName to a Secret with DATABASE_URL, REDIS_URL and KOORDUI_SECRET_KEY." -}}
{{- end -}}
{{- $proxies := ternary (ternary 1 0 .Values.ingress.enabled) .Values.trustedProxies (kindIs "invalid" .Values.trustedProxies) -}}
{{- $own := dict "KOORDUI_URL" .Values.url "KOORDUI_TRUSTED_PROXIES" $proxies "KOORDUI_KOORDINATOR_NAMESPACE" .Values.koordinatorNamespace "KOORDUI_DATA_DIR" "/tmp/koordui" -}}
image: {{ printf "%s:%v" $image (.Values.image.tag | default .Chart.AppVersion) | quote }}
envFrom:
  {{- with .Values.secretName }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
  {{- range .Values.extraEnvFrom }}
  - {{ toJson . }}
  {{- end }}
env:
  {{- range $name, $value := mergeOverwrite $own $settings }}
  {{- if and (ne (toString $value) "") (not (has $name $extraNames)) }}
  - {name: {{ $name | quote }}, value: {{ $value | quote }}}
  {{- end }}
  {{- end }}
  {{- range .Values.extraEnv }}
  - {{ toJson . }}
  {{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- range .Values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
