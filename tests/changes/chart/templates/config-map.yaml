apiVersion: v1
kind: ConfigMap
metadata:
  name: slo-controller-config
  namespace: koordinator-system
data:
  colocation-config: {{ toPrettyJson .Values.colocation | quote }}
  cpu-burst-config: "{}"
