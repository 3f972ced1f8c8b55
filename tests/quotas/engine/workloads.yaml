# One manifest of each kind of workload. The tests find them by name.
apiVersion: v1
kind: Pod
metadata: {name: shell, namespace: ml}
spec:
  overhead:
  containers:
    - {name: main, image: busybox, resources: {limits: {cpu: 2, memory: 1Gi}}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: convert, namespace: ml}
spec:
  parallelism: 8
  completions: 5
  template:
    metadata:
      creationTimestamp: null
    spec:
      restartPolicy: Never
      schedulerName: koord-scheduler
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {}
              matchLabelKeys: [job-name]
      containers:
        - name: main
          image: converter
          resources:
            requests: {cpu: 1500m, memory: 2Gi}
            limits: {koordinator.sh/gpu: 50}
---
apiVersion: batch/v1beta1
kind: CronJob
metadata: {name: nightly, namespace: ml}
spec:
  schedule: 0 2 * * *
  jobTemplate:
    spec:
      parallelism: 4
      template:
        metadata:
          labels: {tier: offline}
        spec:
          restartPolicy: OnFailure
          containers:
            - {name: main, image: report, resources: {requests: {cpu: 1, memory: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: ml}
spec:
  replicas: 3
  selector: {matchLabels: {app: web}}
  template:
    metadata:
      labels: {app: web}
    spec:
      topologySpreadConstraints:
        - {topologyKey: zone, maxSkew: 1, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: web}}}
      containers:
        - {name: web, image: nginx, resources: {requests: {cpu: 250m, memory: 256Mi}}}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: cache, namespace: ml}
spec:
  selector: {matchLabels: {app: cache}}
  template:
    metadata:
      labels: {app: cache}
    spec:
      containers:
        - {name: cache, image: redis, resources: {requests: {cpu: 1, memory: 4Gi}}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: ml}
spec:
  replicas: 2
  serviceName: db
  selector: {matchLabels: {app: db}}
  template:
    metadata:
      labels: {app: db}
    spec:
      containers:
        - {name: db, image: postgres, resources: {requests: {cpu: 2, memory: 8Gi}}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: logs, namespace: ml}
spec:
  selector: {matchLabels: {app: logs}}
  template:
    metadata:
      labels: {app: logs}
    spec:
      hostNetwork: true
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - {name: agent, image: shipper, resources: {requests: {cpu: 100m, memory: 64Mi}}}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: finetune, namespace: ml}
spec:
  runPolicy:
    schedulingPolicy: {minAvailable: 3}
  elasticPolicy: {minReplicas: 2, maxReplicas: 8}
  pytorchReplicaSpecs:
    Worker:
      replicas: 4
      template:
        spec:
          hostNetwork: true
          containers:
            - {name: pytorch, image: trainer, resources: {limits: {nvidia.com/gpu: 8}}}
    Master:
      template:
        spec:
          containers:
            - {name: pytorch, image: trainer, resources: {limits: {cpu: 4, memory: 16Gi}}}
---
apiVersion: kubeflow.org/v1
kind: TFJob
metadata: {name: ranker, namespace: ml}
spec:
  tfReplicaSpecs:
    ps:
      replicas: 2
      template:
        spec:
          containers:
            - {name: tensorflow, image: ranker, resources: {requests: {cpu: 2, memory: 32Gi}}}
    Worker:
      replicas: 6
      template:
        spec:
          containers:
            - {name: tensorflow, image: ranker, resources: {requests: {cpu: 8, memory: 8Gi}}}
---
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata: {name: solver, namespace: ml}
spec:
  launcherCreationPolicy: WaitForWorkersReady
  mpiReplicaSpecs:
    Launcher:
      template:
        spec:
          containers:
            - {name: launcher, image: solver, resources: {requests: {cpu: 1, memory: 128Mi}}}
    Worker:
      replicas: 4
      template:
        spec:
          containers:
            - {name: worker, image: solver, resources: {requests: {cpu: 16, memory: 32Gi}}}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: serving, namespace: ml}
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    template:
      spec:
        containers:
          - {name: ray-head, image: ray, resources: {limits: {cpu: 2, memory: 4Gi}}}
  workerGroupSpecs:
    - groupName: hosts
      replicas: 5
      maxReplicas: 3
      numOfHosts: 2
      template:
        spec:
          containers:
            - {name: ray-worker, image: ray, resources: {limits: {cpu: 8, memory: 16Gi}}}
    - groupName: small
      minReplicas: 2
      template:
        spec:
          containers:
            - {name: ray-worker, image: ray, resources: {limits: {cpu: 1, memory: 2Gi}}}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: tune, namespace: ml}
spec:
  entrypoint: python tune.py
  rayClusterSpec:
    headGroupSpec:
      template:
        spec:
          containers:
            - {name: ray-head, image: ray, resources: {limits: {cpu: 1, memory: 2Gi}}}
    workerGroupSpecs:
      - groupName: trials
        replicas: 1
        template:
          spec:
            containers:
              - {name: ray-worker, image: ray, resources: {limits: {cpu: 4, memory: 8Gi}}}
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: pretrain, namespace: ml}
spec:
  startupPolicy: {startupPolicyOrder: InOrder}
  replicatedJobs:
    - name: leader
      template:
        spec:
          template:
            spec:
              containers:
                - {name: main, image: trainer, resources: {requests: {cpu: 1, memory: 1Gi}}}
    - name: slices
      replicas: 3
      template:
        spec:
          parallelism: 4
          completions: 4
          template:
            spec:
              containers:
                - {name: main, image: trainer, resources: {requests: {cpu: 6, memory: 24Gi}}}
---
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata:
  name: etl
  namespace: ml
  labels: {team: data}
spec:
  type: Scala
  mode: cluster
  sparkConf:
    spark.kubernetes.executor.label.stage: load
  nodeSelector: {pool: general}
  driver:
    cores: 1
    coreLimit: 1200m
    memory: 512m
    schedulerName: koord-scheduler
  executor:
    instances: 3
    cores: 4
    coreRequest: 3500m
    memory: 8g
    gpu: {name: nvidia.com/gpu, quantity: 1}
    nodeSelector: {pool: gpu}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists}
---
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: crunch, namespace: ml}
spec:
  minAvailable: 4
  priorityClassName: koord-prod
  tasks:
    - name: worker
      replicas: 6
      template:
        spec:
          containers:
            - {name: main, image: cruncher, resources: {requests: {cpu: 4, memory: 4Gi}}}
