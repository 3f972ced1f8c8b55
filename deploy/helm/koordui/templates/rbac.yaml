{{- if not (has .Values.access (list "read-only" "editing" "control")) }}
{{- fail "access must be read-only, editing or control." }}
{{- end }}
{{- $editing := ne .Values.access "read-only" }}
{{- /* These objects are outside the release's namespace, so their name includes it. */}}
{{- $role := printf "%s:%s" .Release.Namespace (include "koordui.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "koordui.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "koordui.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $role }}
  labels: {{- include "koordui.labels" . | nindent 4 }}
rules:
  # The UID of kube-system identifies the cluster.
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  - {apiGroups: [""], resources: [namespaces, nodes, pods], verbs: [list, watch]}
  - {apiGroups: [scheduling.sigs.k8s.io], resources: [elasticquotas], verbs: [list, watch]}
  - {apiGroups: [quota.koordinator.sh], resources: [elasticquotaprofiles], verbs: [list, watch]}
  - {apiGroups: [slo.koordinator.sh], resources: [nodemetrics], verbs: [list, watch]}
  - {apiGroups: [scheduling.koordinator.sh], resources: [devices], verbs: [list, watch]}
  - {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], verbs: [list, watch]}
  # To tell whether a workload starts.
  - {apiGroups: [scheduling.sigs.k8s.io], resources: [podgroups], verbs: [list, watch]}
  - {apiGroups: [scheduling.koordinator.sh], resources: [reservations], verbs: [list, watch]}
  - {apiGroups: [config.koordinator.sh], resources: [clustercolocationprofiles], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  # To detect Koordinator's version and feature gates, and whether a koord-manager runs in any namespace.
  - {apiGroups: [apps], resources: [deployments], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [koordinator-manager], verbs: [list, watch]}
  # To tell which scheduler leads, and so which configuration is in effect.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [koord-scheduler], verbs: [list, watch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [koordinator-mutating-webhook-configuration]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [koordinator-validating-webhook-configuration]
    verbs: [list, watch]
  {{- if $editing }}
  - {apiGroups: [scheduling.sigs.k8s.io], resources: [elasticquotas], verbs: [get, create, patch, delete]}
  # To check that a new quota's namespace exists.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  {{- end }}
  {{- if eq .Values.access "control" }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [slo.koordinator.sh], resources: [nodemetrics], verbs: [create, patch]}
  - {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], verbs: [patch]}
  {{- end }}
  {{- /* The text "false", as --set-string gives it, must not turn a switch on. */}}
  {{- if eq (toString .Values.reclaim) "true" }}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # To evict nothing if a budget would refuse some of the evictions.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  {{- end }}
  {{- if eq (toString .Values.enforceBudgets) "true" }}
  # koordui creates these by server-side apply, for which RBAC can limit create to a name.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
    resourceNames: [koordui-budgets]
    verbs: [get, create, patch, delete]
  # To narrow a gated pod's node selection, and to lift its gate.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  # Only the API server's metrics tell whether the feature gate for that policy is on.
  - {nonResourceURLs: [/metrics], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $role }}
  namespace: {{ .Values.koordinatorNamespace }}
  labels: {{- include "koordui.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ quote .Values.policyConfigMap }}, {{ quote .Values.schedulerConfigMap }}]
    verbs: [list, watch]
  {{- if $editing }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote .Values.policyConfigMap }}], verbs: [get, patch]}
  # For a cluster that lacks that ConfigMap. RBAC cannot limit create to a name.
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  {{- end }}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ quote $role }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Values.koordinatorNamespace }}
  {{- end }}
  labels: {{- include "koordui.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "koordui.name" $ }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
