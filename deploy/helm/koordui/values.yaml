image:
  # Required. Build the Dockerfile, and push the image to a registry of yours.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullSecrets: []

# Required. A Secret in the release's namespace with DATABASE_URL, REDIS_URL and KOORDUI_SECRET_KEY.
# Any other key, such as KOORDUI_ADMIN_PASSWORD, becomes a setting too.
secretName: ""

# What the service account may do. Each level includes those before it.
#   read-only  read the cluster, and check whether koord-manager runs
#   editing    change quotas and node policies
#   control    write computed resources to Nodes, once an admin turns control mode on
access: read-only

koordinatorNamespace: koordinator-system
# The ConfigMaps in that namespace that koordui may read. `koordui doctor` says which ones Koordinator uses.
# On Alibaba's ACK, set koordinatorNamespace to kube-system and policyConfigMap to ack-slo-config.
policyConfigMap: slo-controller-config
schedulerConfigMap: koord-scheduler-config

# The URL at which people open koordui, such as https://ops.example.com/koordui. The Ingress takes its host and path from it.
url: ""
# How many proxies in front of koordui append to X-Forwarded-For. Default: 1 with the Ingress, else 0.
trustedProxies: null

ingress:
  enabled: false
  className: ""
  annotations: {}
  # The Secret with the certificate for an https url. Default: the ingress controller's own certificate.
  tlsSecretName: ""

# Further settings, such as KOORDUI_DECORATORS: gpu-model.
settings: {}

# Each process has its own Deployment. A second watcher replica is only a standby.
processes:
  web: {replicas: 2, resources: {requests: {cpu: 200m, memory: 384Mi}}}
  watcher: {replicas: 1, resources: {requests: {cpu: 100m, memory: 256Mi}}}
  compute: {replicas: 1, resources: {requests: {cpu: 200m, memory: 256Mi}}}
  apply: {replicas: 1, resources: {requests: {cpu: 50m, memory: 192Mi}}}
  control: {replicas: 1, resources: {requests: {cpu: 50m, memory: 128Mi}}}
  beat: {replicas: 1, resources: {requests: {cpu: 10m, memory: 128Mi}}}

podAnnotations: {}
nodeSelector: {}
tolerations: []
