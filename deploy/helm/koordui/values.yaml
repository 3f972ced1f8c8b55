image:
  # Required. Build the Dockerfile, and push the image to a registry of yours.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullSecrets: []

# A Secret in the release's namespace with DATABASE_URL, REDIS_URL and KOORDUI_SECRET_KEY.
# Any other key, such as KOORDUI_ADMIN_PASSWORD, becomes a setting too.
# It is required, unless those three come from settings such as DATABASE_URL_FILE, from extraEnv or from extraEnvFrom.
secretName: ""

# What the service account may do. Each level includes those before it.
#   read-only  read the cluster, and check whether koord-manager runs
#   editing    change quotas and node policies
#   control    write computed resources to Nodes, once an admin turns control mode on
access: read-only
# Lets an editor of the whole cluster evict borrowed pods, so that a quota gets its min back. No level of access includes it.
reclaim: false
# Lets an admin switch on enforced budgets. koordui may then patch every pod, and write an admission policy, which can change
# any new object: that is close to cluster-admin. Stop enforcing in the cluster's settings before you set this back to false.
enforceBudgets: false

koordinatorNamespace: koordinator-system
# The ConfigMaps in that namespace that koordui may read. `koordui doctor` says which ones Koordinator uses.
# On Alibaba's ACK, set koordinatorNamespace to kube-system and policyConfigMap to ack-slo-config.
policyConfigMap: slo-controller-config
schedulerConfigMap: koord-scheduler-config

# The URL at which people open koordui, such as https://ops.example.com/koordui. The Ingress takes its host and path from it.
# The links in notifications begin with it.
url: ""
# How many proxies in front of koordui append to X-Forwarded-For. Default: 1 with the Ingress, else 0.
trustedProxies: null

ingress:
  enabled: false
  className: ""
  # The chart adds annotations that make the NGINX controllers accept bodies of 16 MiB. These override them.
  annotations: {}
  # The Secret with the certificate for an https url. Default: the ingress controller's own certificate.
  tlsSecretName: ""

service:
  # The default suits IPv4, IPv6 and dual-stack clusters.
  ipFamilyPolicy: PreferDualStack
  ipFamilies: []

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  # Required. A Secret in the release's namespace with the API token of a koordui user who has the viewer role.
  tokenSecretName: ""
  tokenSecretKey: token
  # The labels by which your Prometheus selects ServiceMonitors, such as release: kube-prometheus-stack.
  labels: {}
  interval: 60s
  # Default: Prometheus' own.
  scrapeTimeout: ""

# Further settings, such as KOORDUI_DECORATORS: spot.
settings: {}

# These have Kubernetes' own form, and apply to every process and to the migration before it.
extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []

# Each process has its own Deployment. A second watcher replica is only a standby.
processes:
  web: {replicas: 2, resources: {requests: {cpu: 200m, memory: 384Mi}}}
  watcher: {replicas: 1, resources: {requests: {cpu: 100m, memory: 256Mi}}}
  compute: {replicas: 1, resources: {requests: {cpu: 200m, memory: 256Mi}}}
  apply: {replicas: 1, resources: {requests: {cpu: 50m, memory: 192Mi}}}
  control: {replicas: 1, resources: {requests: {cpu: 50m, memory: 256Mi}}}
  beat: {replicas: 1, resources: {requests: {cpu: 10m, memory: 128Mi}}}

# Added to the pods' security context, such as fsGroup: 10001. By default they run as the image's user, or as the one that OpenShift chooses.
podSecurityContext: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
