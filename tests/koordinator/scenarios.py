"""Random small clusters, each with one workload. A seed picks a few features, which then act together."""

import json
from random import Random

from koordui.core.pods import PREEMPTIBLE_LABEL, QUOTA_LABEL
from koordui.sandbox.demo.nodes import timestamp
from koordui.sandbox.resources import manifest
from tests import builders
from tests.koordinator.configuration import SCHEDULER, scheduler_config_map

FEATURES = (
    "selectors",
    "cards",
    "shares",
    "load",
    "gang",
    "quotas",
    "preemption",
    "profile",
    "reservations",
    "ports",
    "affinity",
    "spread",
    "templates",
)
NAMESPACE = "apps"
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
GPU, BATCH_CPU, BATCH_MEMORY = "nvidia.com/gpu", "kubernetes.io/batch-cpu", "kubernetes.io/batch-memory"
GPU_CORE, GPU_MEMORY, GPU_RATIO = (f"koordinator.sh/gpu-{name}" for name in ("core", "memory", "memory-ratio"))
GANG, POD_GROUP_LABEL = "gang.scheduling.koordinator.sh/", "pod-group.scheduling.sigs.k8s.io"
DISABLE_PREEMPTIBLE = "scheduling.koordinator.sh/disable-preemptible"
PRIORITIES = {"low": 100, "normal": 500, "high": 1000}
POOLS = ("red", "blue")


def pod_template(requests, labels=None, **spec):
    asked = builders.resources(requests)
    limits = {name: amount for name, amount in asked.items() if "/" in name}
    container = {"name": "pytorch", "image": "app", "resources": {"requests": asked, "limits": limits}}
    return {
        "metadata": {"labels": labels or {}, "annotations": {}},
        "spec": {"schedulerName": SCHEDULER, "restartPolicy": "Never", "containers": [container], **spec},
    }


class Scenario:
    """`objects` are created first, and the scheduler places the pods among them. Then comes `workload`."""

    def __init__(self, seed, always=(), never=()):
        self.random = random = Random(seed)
        self.features = {*random.sample(FEATURES, random.randint(1, 5)), *always} - set(never)
        self.has_gpus = bool(self.features & {"cards", "shares"})
        self.keeps_pending_pods = self.chance(0.2)
        self.nodes = [self._node(f"n{index}") for index in range(random.randint(1, 5))]
        self.objects = [manifest("Namespace", NAMESPACE), self._scheduler_config(), *self.nodes]
        self.objects += [manifest("PriorityClass", name, value=value) for name, value in PRIORITIES.items()]
        self.objects += [manifest("PriorityClass", "patient", value=900, preemptionPolicy="Never")]
        self.objects += [self._device(node) for node in self.nodes if GPU in node["status"]["allocatable"]]
        self.objects += self._quotas() if "quotas" in self.features else []
        self.objects += self._reservations() if "reservations" in self.features else []
        earlier = [self._earlier_pod(node) for node in self.nodes for _ in range(random.randint(0, 4))]
        for index, pod in enumerate(earlier):
            pod["metadata"] |= {"name": f"earlier-{index:02}", "namespace": NAMESPACE}
        self.objects += earlier
        self.workload = self._workload()

    def chance(self, probability):
        return self.random.random() < probability

    def uses(self, feature, probability=1):
        return feature in self.features and self.chance(probability)

    def _scheduler_config(self):
        quota = {"enableCheckParentQuota": True} if self.uses("quotas", 0.2) else {}
        thresholds = [
            {"usageThresholds": {"cpu": 50, "memory": 70}},
            {"filterExpiredNodeMetrics": True},
            {"prodUsageThresholds": {"cpu": 45}},
            {"estimatedScalingFactors": {"cpu": 50, "memory": 100}},
            {"aggregated": {"usageThresholds": {"cpu": 60}, "usageAggregationType": "p95"}},
        ]
        load = self.random.choice(thresholds) if self.uses("load", 0.4) else {}
        return scheduler_config_map(not self.uses("preemption", 0.25), ElasticQuota=quota, LoadAwareScheduling=load)

    def _node(self, name):
        random = self.random
        cores = random.choice([16, 24, 32, 64])
        offered = {"cpu": cores, "memory": f"{cores * 4}Gi", "pods": 5 if self.chance(0.1) else 110}
        if self.has_gpus and self.chance(0.9):
            cards, gibibytes = random.choice([2, 4, 8]), random.choice([24, 80])
            offered |= {GPU: cards, GPU_MEMORY: f"{cards * gibibytes}Gi"}
            offered |= dict.fromkeys(
                (GPU_CORE, GPU_RATIO, "koordinator.sh/gpu", "koordinator.sh/gpu.shared"), cards * 100
            )
        if self.uses("profile", 0.85):
            offered |= {BATCH_CPU: random.randint(2, cores // 2) * 1000, BATCH_MEMORY: f"{cores}Gi"}
        labels = {HOST: name, "pool": random.choice(POOLS), "generation": str(random.randint(3, 6))}
        if self.chance(0.92):
            labels[ZONE] = random.choice("abc")
        node = builders.node(name, allocatable=offered, labels=labels)
        if self.chance(0.08):
            kept = {"resources": {"cpu": str(random.randint(1, 6))}}
            node["metadata"]["annotations"]["node.koordinator.sh/reservation"] = json.dumps(kept)
        if self.uses("selectors", 0.3):
            effect = random.choice(["NoSchedule", "NoSchedule", "NoExecute", "PreferNoSchedule"])
            node["spec"]["taints"] = [{"key": "dedicated", "value": random.choice(["ml", "db"]), "effect": effect}]
        if self.uses("selectors", 0.15):
            node["spec"]["unschedulable"] = True
        return node

    def _device(self, node):
        offered = node["status"]["allocatable"]
        count = int(offered[GPU])
        resources = {GPU_CORE: "100", GPU_RATIO: "100", GPU_MEMORY: f"{int(offered[GPU_MEMORY][:-2]) // count}Gi"}
        cards = [
            {"type": "gpu", "id": f"GPU-{minor}", "minor": minor, "health": self.chance(0.95), "resources": resources}
            for minor in range(count)
        ]
        return manifest("Device", node["metadata"]["name"], spec={"devices": cards})

    def _quotas(self):
        """``team`` has the workload, and ``other`` competes with it. Both may be in ``dept``."""
        random = self.random
        names = [
            "cpu",
            *([GPU] if "cards" in self.features else []),
            *([GPU_RATIO] if self.uses("shares", 0.6) else []),
        ]
        names += [BATCH_CPU] if self.uses("profile", 0.7) else []
        total = {name: sum(int(node["status"]["allocatable"].get(name, 0)) for node in self.nodes) for name in names}

        def share(low, high):
            return {name: int(amount * random.uniform(low, high)) for name, amount in total.items()}

        parent = "dept" if self.chance(0.4) else None
        mins = {"team": share(0, 0.5), "other": share(0, 0.8)}
        quotas = []
        if parent:
            least = {name: mins["team"][name] + mins["other"][name] for name in total}
            most = {name: least[name] + extra for name, extra in share(0, 0.4).items()}
            quotas.append(builders.quota(parent, min=least, max=most, is_parent=True, namespace=NAMESPACE))
        for team, least in mins.items():
            most = {name: least[name] + extra for name, extra in share(0, random.choice([0.2, 1])).items()}
            options = {"lends": self.chance(0.6), "namespaces": [NAMESPACE] if team == "team" else None}
            quotas.append(builders.quota(team, min=least, max=most, parent=parent, namespace=NAMESPACE, **options))
        return quotas

    def _requests(self, cores=(1, 2, 3, 4, 6, 8, 12)):
        random = self.random
        requests = {"cpu": random.choice(cores), "memory": f"{random.choice([1, 2, 8, 24])}Gi"}
        whole = [{GPU: count} for count in (1, 1, 2, 2, 4, 8)]
        percent = random.choice([25, 30, 50, 60])
        shared = [
            {GPU_CORE: percent, GPU_RATIO: percent},
            {GPU_CORE: percent, GPU_RATIO: random.choice([20, 70])},
            {GPU_RATIO: percent},
            {GPU_MEMORY: f"{random.choice([8, 12, 20, 40])}Gi"},
            {"koordinator.sh/gpu": random.choice([percent, 100, 200])},
            {"koordinator.sh/gpu.shared": 2, GPU_CORE: 2 * percent, GPU_RATIO: 2 * percent},
        ]
        options = (whole if "cards" in self.features else []) + (shared if "shares" in self.features else [])
        if options and self.chance(0.85):
            requests |= random.choice(options) | {"cpu": random.choice(cores[:3])}
        return requests

    def _pinned(self, node, requests, labels=None):
        selector = {HOST: node["metadata"]["name"]}
        return pod_template(requests, labels, nodeSelector=selector, tolerations=[{"operator": "Exists"}])

    def _reservations(self):
        reservations = []
        for index in range(self.random.randint(1, 3)):
            template = self._pinned(self.random.choice(self.nodes), self._requests(cores=(4, 8, 12)))
            template["metadata"] = {"namespace": NAMESPACE}
            spec = {
                "template": template,
                "owners": [
                    {"labelSelector": {"matchLabels": {"app": self.random.choice(["job", "job", "db", "none"])}}}
                ],
                "allocateOnce": self.chance(0.5),
                "ttl": "0s",
            }
            if self.chance(0.4):
                spec["allocatePolicy"] = self.random.choice(["Aligned", "Restricted"])
            reservations.append(manifest("Reservation", f"reserved-{index}", labels={"kept-for": "job"}, spec=spec))
        return reservations

    def _earlier_pod(self, node):
        random = self.random
        pod = self._pinned(node, self._requests(), {"app": random.choice(["db", "web"])})
        labels, spec = pod["metadata"]["labels"], pod["spec"]
        if self.uses("quotas", 0.85):
            labels[QUOTA_LABEL] = random.choice(["team", "other", "other"])
        if self.uses("preemption"):
            spec["priorityClassName"] = random.choice(["low", "low", "normal", "high"])
            if self.chance(0.15):
                labels |= random.choice([{PREEMPTIBLE_LABEL: "false"}, {DISABLE_PREEMPTIBLE: "true"}])
        if self.uses("ports", 0.25):
            spec["containers"][0]["ports"] = [self._port()]
        if self.uses("affinity", 0.1):
            spec["affinity"] = {"podAntiAffinity": self._pod_term("job")}
        return {"apiVersion": "v1", "kind": "Pod", **pod}

    def _port(self):
        port = {"containerPort": 80, "hostPort": self.random.choice([8080, 8080, 9090])}
        return port | self.random.choice([{}, {}, {"protocol": "UDP"}, {"hostIP": "10.0.0.1"}])

    def _pod_term(self, app):
        term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": self.random.choice([HOST, ZONE])}
        return {"requiredDuringSchedulingIgnoredDuringExecution": [term]}

    def _workload(self):
        counts = {"Worker": self.random.randint(1, 10)}
        if "templates" in self.features:
            counts = {"Master": 1, **counts}
        shared = self._shared_template()
        roles = {}
        for role, count in counts.items():
            template = json.loads(json.dumps(shared))
            template["spec"]["containers"][0] |= self._container()
            roles[role] = {"replicas": count, "template": template}
        if self.uses("gang"):
            self._form_gangs(roles)
        metadata = {"name": "job", "namespace": NAMESPACE}
        if len(roles) == 1:
            spec = {"parallelism": counts["Worker"], "template": roles["Worker"]["template"]}
            return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
        spec = {"pytorchReplicaSpecs": roles}
        return {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": metadata, "spec": spec}

    def _container(self):
        container = pod_template(self._requests())["spec"]["containers"][0]
        if self.uses("load", 0.3):
            container["resources"]["limits"]["cpu"] = str(2 * int(container["resources"]["requests"]["cpu"]))
        if self.uses("ports", 0.9):
            container["ports"] = [self._port()]
        return container

    def _shared_template(self):
        random = self.random
        template = pod_template({}, {"app": "job"})
        labels, spec = template["metadata"]["labels"], template["spec"]
        if self.uses("quotas", 0.85):
            labels[QUOTA_LABEL] = "dept" if self.chance(0.05) else "team"
            if self.chance(0.15):
                labels[PREEMPTIBLE_LABEL] = "false"
        if self.uses("preemption"):
            spec["priorityClassName"] = random.choice(["normal", "high"] * 4 + ["patient"])
        if self.chance(0.02):
            spec["schedulingGates"] = [{"name": "example.com/hold"}]
        affinity = self._node_constraints(spec) if self.uses("selectors") else {}
        if self.uses("affinity"):
            kind = random.choice(["podAffinity", "podAntiAffinity", "podAntiAffinity"])
            affinity[kind] = self._pod_term(random.choice(["job", "db"]))
        if affinity:
            spec["affinity"] = affinity
        if self.uses("spread"):
            spec["topologySpreadConstraints"] = [self._spread()]
        if self.uses("reservations", 0.15):
            required = json.dumps({"reservationSelector": {"kept-for": "job"}})
            template["metadata"]["annotations"]["scheduling.koordinator.sh/reservation-affinity"] = required
        if self.chance(0.1):
            helper = {"name": "helper", "image": "app", "resources": {"limits": {"cpu": str(random.randint(1, 8))}}}
            spec["initContainers"] = [helper | random.choice([{}, {"restartPolicy": "Always"}])]
        if self.uses("profile"):
            self._add_profile(template)
        return template

    def _node_constraints(self, spec):
        random = self.random
        tolerations = [
            {"key": "dedicated", "value": "ml"},
            {"key": "dedicated", "operator": "Exists", "effect": "NoSchedule"},
            {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
        ]
        spec["tolerations"] = random.sample(tolerations, random.randint(0, 2))
        if self.chance(0.4):
            spec["nodeSelector"] = {"pool": random.choice(POOLS)}
        if self.chance(0.5):
            return {}
        expressions = [
            {"key": ZONE, "operator": random.choice(["In", "NotIn"]), "values": random.sample("abc", 2)},
            {"key": "generation", "operator": random.choice(["Gt", "Lt"]), "values": [str(random.randint(4, 5))]},
            {"key": ZONE, "operator": "Exists"},
        ]
        terms = [
            {"matchExpressions": random.sample(expressions, random.randint(1, 2))} for _ in range(random.randint(1, 2))
        ]
        return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}

    def _spread(self):
        constraint = {
            "maxSkew": self.random.randint(1, 2),
            "topologyKey": self.random.choice([HOST, ZONE]),
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": ["job", "web"]}]},
        }
        options = [{}, {}, {"minDomains": 3}, {"nodeTaintsPolicy": "Honor"}, {"nodeAffinityPolicy": "Ignore"}]
        return constraint | self.random.choice(options)

    def _form_gangs(self, roles):
        """All the pods form one gang, or each role forms its own and the gangs must start together."""
        settings = {GANG + "mode": "NonStrict"} if self.chance(0.2) else {}
        if self.chance(0.15):
            settings[GANG + "match-policy"] = self.random.choice(["only-waiting", "waiting-and-running"])
        gangs = {"gang": list(roles.values())}
        if len(roles) > 1 and self.chance(0.4):
            gangs = {name.lower(): [role] for name, role in roles.items()}
            settings[GANG + "groups"] = json.dumps([f"{NAMESPACE}/{name}" for name in gangs])
        has_pod_groups = self.chance(0.5)
        for name, members in gangs.items():
            count = sum(role["replicas"] for role in members)
            minimum = self.random.choice(
                [count, count, self.random.randint(1, count), self.random.randint(1, count + 2)]
            )
            for metadata in (role["template"]["metadata"] for role in members):
                if has_pod_groups:
                    metadata["labels"][POD_GROUP_LABEL] = name
                else:
                    metadata["annotations"] |= {GANG + "name": name, GANG + "min-available": str(minimum), **settings}
            if has_pod_groups and self.chance(0.85):
                spec = {"minMember": minimum}
                self.objects.append(manifest("PodGroup", name, NAMESPACE, annotations=settings, spec=spec))

    def _add_profile(self, template):
        """The profile usually turns the pods into batch pods. Now and then it makes pods that the webhook denies."""
        spec = {"selector": {"matchLabels": {"tier": "offline"}}, "schedulerName": SCHEDULER}
        classes = [("koord-batch", "BE")] * 6 + [("koord-prod", "LS"), ("koord-prod", "BE")]
        spec["priorityClassName"], spec["qosClass"] = self.random.choice(classes)
        self.objects.append(manifest("ClusterColocationProfile", "offline", spec=spec))
        if self.chance(0.9):
            template["metadata"]["labels"]["tier"] = "offline"
            del template["spec"]["schedulerName"]

    def node_metrics(self, pods, now):
        """What koordlet would report, if load is a feature. It has not yet measured some of the pods."""
        random, metrics = self.random, []
        for node in self.nodes if "load" in self.features else ():
            name, cores = node["metadata"]["name"], int(node["status"]["allocatable"]["cpu"])

            def usage(highest, cores=cores):
                cpu, memory = random.randint(0, cores * highest * 10), random.randint(0, cores * highest * 50)
                return {"resources": {"cpu": f"{cpu}m", "memory": f"{memory}Mi"}}

            measured = [
                {
                    "name": pod["metadata"]["name"],
                    "namespace": NAMESPACE,
                    "podUsage": usage(10),
                    "priority": "koord-prod",
                }
                for pod in pods
                if pod["spec"].get("nodeName") == name and self.chance(0.8)
            ]
            report = {"nodeUsage": usage(75), "aggregatedNodeUsages": [{"duration": "5m", "usage": {"p95": usage(75)}}]}
            # A pod that started shortly before the report is estimated, so some reports are dated ahead.
            updated = timestamp(now + random.choice([0, 0, 600, 600, -600]))
            status = {"updateTime": updated, "nodeMetric": report, "podsMetric": measured}
            if self.chance(0.9):
                metrics.append(manifest("NodeMetric", name, spec={}, status=status))
        return metrics
