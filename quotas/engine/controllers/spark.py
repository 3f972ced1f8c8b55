"""The SparkApplication. Spark builds its pods from its properties, and the operator's webhook adds the rest."""

import re
from typing import Any, Literal

from msgspec import field

from koordui.core.gojson import parse_float
from koordui.core.kinds import ApiStruct
from koordui.core.problems import Problem
from koordui.core.quantity import QuantityError, parse_quantity
from quotas.engine.controllers.templates import (
    ControllerOutput,
    Count,
    ManifestError,
    PodTemplate,
    ReplicaGroup,
    WorkloadManifest,
    convert,
)

_MIB = 2**20
_JVM_UNITS = {"b": 1} | {
    letter + ending: 1024**power for power, letter in enumerate("kmgtp", 1) for ending in ("", "b")
}
_Setting = tuple[str, str]
"""A value, and the path at which the manifest sets it."""


class _SparkGpu(ApiStruct):
    name: str = ""
    quantity: int = 0


class _SparkVolumeMount(ApiStruct):
    name: str = ""


class _SparkPodSpec(ApiStruct):
    template: PodTemplate = field(default_factory=PodTemplate)
    instances: Count | None = None
    cores: Count | None = None
    core_request: str | float | None = None
    core_limit: str | float | None = None
    memory: str | int | None = None
    memory_overhead: str | int | None = None
    gpu: _SparkGpu = field(default_factory=_SparkGpu)
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    node_selector: dict[str, str] = {}
    affinity: dict[str, Any] = {}
    tolerations: list[dict[str, Any]] = []
    sidecars: list[dict[str, Any]] = []
    init_containers: list[dict[str, Any]] = []
    volume_mounts: list[_SparkVolumeMount] = []
    scheduler_name: str = ""
    priority_class_name: str = ""
    host_network: bool = False
    pod_name: str = ""


class _DynamicAllocation(ApiStruct):
    enabled: bool = False
    initial_executors: Count | None = None
    min_executors: Count | None = None


class _SparkApplicationSpec(ApiStruct):
    type: Literal["Java", "Scala", "Python", "R"] = "Scala"
    mode: Literal["cluster", "client", "in-cluster-client"] = "cluster"
    driver: _SparkPodSpec = field(default_factory=_SparkPodSpec)
    executor: _SparkPodSpec = field(default_factory=_SparkPodSpec)
    spark_conf: dict[str, str | bool | int | float] = {}
    memory_overhead_factor: str | float | None = None
    dynamic_allocation: _DynamicAllocation = field(default_factory=_DynamicAllocation)
    node_selector: dict[str, str] = {}
    volumes: list[dict[str, Any]] = []
    batch_scheduler: str = ""
    suspend: bool = False

    def setting(self, key: str, value: object = None, path: str = "", default: str = "") -> _Setting:
        """A field of the manifest, which is at `path`, overrides the Spark property `key`."""
        if value is not None:
            return str(value), f"spec.{path}"
        return str(self.spark_conf.get(key, default)), f"spec.sparkConf.{key}"

    def is_on(self, key: str) -> bool:
        return self.setting(key)[0].lower() == "true"

    def below(self, prefix: str) -> dict[str, str]:
        """The Spark properties that start with this prefix, without it."""
        return {key[len(prefix) :]: self.setting(key)[0] for key in self.spark_conf if key.startswith(prefix)}


def read_spark_application(workload: WorkloadManifest) -> ControllerOutput:
    spec = convert(workload.spec, _SparkApplicationSpec, "spec")
    driver = spec.driver.pod_name or spec.setting("spark.kubernetes.driver.pod.name")[0] or f"{workload.name}-driver"
    output = ControllerOutput([], f"{re.escape(workload.owner)}|Pod/{re.escape(driver)}", spec.suspend)
    is_dynamic = spec.dynamic_allocation.enabled or spec.is_on("spark.dynamicAllocation.enabled")
    roles = [("driver", 1, workload.owner)] if spec.mode == "cluster" else []
    for role, count, owner in (*roles, ("executor", _executors(spec, is_dynamic), f"Pod/{driver}")):
        template, path, is_driver = _spark_template(workload, spec, role), f"spec.{role}.template", role == "driver"
        output.groups.append(
            ReplicaGroup(role, template, count, path, owner, single=is_driver, after_earlier=not is_driver)
        )
        if spec.setting(f"spark.kubernetes.{role}.podTemplateFile")[0]:
            output.unchecked.append(f"the {role}'s podTemplateFile")
        if spec.below(f"spark.kubernetes.{role}.volumes.persistentVolumeClaim."):
            output.unchecked.append("volumes")
        if template.spec.get("hostNetwork") is True:
            output.unchecked.append("Spark's host ports")
    if is_dynamic:
        message = "The answer is for the executors that the application starts with. Spark may add more later."
        output.notes.append(Problem("elastic", "", "spec.dynamicAllocation", message))
    return output


def _executors(spec: _SparkApplicationSpec, is_dynamic: bool) -> int:
    settings = [spec.setting("spark.executor.instances", spec.executor.instances, default="0" if is_dynamic else "1")]
    if is_dynamic:
        settings += (
            spec.setting(
                "spark.dynamicAllocation.initialExecutors", spec.dynamic_allocation.initial_executors, "", "0"
            ),
            spec.setting("spark.dynamicAllocation.minExecutors", spec.dynamic_allocation.min_executors, "", "0"),
        )
    for value, path in settings:
        if not re.fullmatch("[0-9]{1,18}", value):
            raise ManifestError(path, f"{value[:100]!r} is not a number of executors.")
    return max(int(value) for value, _ in settings)


def _spark_template(workload: WorkloadManifest, spec: _SparkApplicationSpec, role: str) -> PodTemplate:
    own: _SparkPodSpec = getattr(spec, role)
    template, path, prefix = own.template, f"spec.{role}.template", f"spark.kubernetes.{role}."
    containers = list(template.items("containers", path))
    name = f"spark-kubernetes-{role}"
    index = next((index for index, container in enumerate(containers) if container.get("name") == name), 0)
    main = containers.pop(index) if containers else {"name": name}
    stated = convert(main.get("resources", {}), dict[str, dict[str, Any]], f"{path}.spec.containers[{index}].resources")
    resources = {part: stated.get(part, {}) | amounts for part, amounts in _spark_resources(spec, role).items()}
    selector = convert(template.spec.get("nodeSelector", {}), dict[str, str], f"{path}.spec.nodeSelector")
    for more in (
        spec.below("spark.kubernetes.node.selector."),
        spec.node_selector,
        spec.below(f"{prefix}node.selector."),
    ):
        selector = selector | more
    mounted = [mount.name for mount in own.volume_mounts]
    scheduler = spec.setting(f"{prefix}scheduler.name")[0] or spec.setting("spark.kubernetes.scheduler.name")[0]
    template = template.with_spec(
        containers=[main | {"resources": resources}, *containers, *own.sidecars],
        initContainers=template.items("initContainers", path) + own.init_containers,
        tolerations=template.items("tolerations", path) + own.tolerations,
        volumes=template.items("volumes", path) + [volume for volume in spec.volumes if volume.get("name") in mounted],
        nodeSelector=selector | own.node_selector,
        affinity=own.affinity,
        schedulerName=spec.batch_scheduler or own.scheduler_name or scheduler,
        priorityClassName=own.priority_class_name,
        hostNetwork=own.host_network,
    )
    inherited = {key: value for key, value in workload.metadata.labels.items() if not key.startswith("kueue.x-k8s.io/")}
    added = {
        "spark-role": role,
        "spark-app-name": workload.name,
        "spark-app-selector": f"spark-{workload.hash}",
        "sparkoperator.k8s.io/app-name": workload.name,
        "sparkoperator.k8s.io/launched-by-spark-operator": "true",
    }
    template = template.with_labels(spec.below(f"{prefix}label.") | inherited | own.labels | added)
    return template.with_annotations(spec.below(f"{prefix}annotation.") | own.annotations)


def _spark_resources(spec: _SparkApplicationSpec, role: str) -> dict[str, dict[str, str]]:
    own: _SparkPodSpec = getattr(spec, role)
    memory = f"{_memory_mib(spec, role)}Mi"
    request = spec.setting(f"spark.kubernetes.{role}.request.cores", own.core_request, f"{role}.coreRequest")
    cores = request if request[0] else spec.setting(f"spark.{role}.cores", own.cores, f"{role}.cores", "1")
    limits = {"memory": memory}
    if (limit := spec.setting(f"spark.kubernetes.{role}.limit.cores", own.core_limit, f"{role}.coreLimit"))[0]:
        limits["cpu"] = _quantity(limit)
    for key, vendor in spec.below(f"spark.{role}.resource.").items():
        resource, _, part = key.partition(".")
        if part == "vendor":
            limits[f"{vendor}/{resource}"] = _quantity(spec.setting(f"spark.{role}.resource.{resource}.amount"))
    if own.gpu.name and own.gpu.quantity > 0:
        limits[own.gpu.name] = str(own.gpu.quantity)
    return {"requests": {"cpu": _quantity(cores), "memory": memory}, "limits": limits}


def _memory_mib(spec: _SparkApplicationSpec, role: str) -> int:
    """The heap, the overhead, and for an executor the off-heap and Python memory."""
    own: _SparkPodSpec = getattr(spec, role)
    heap = _mebibytes(spec.setting(f"spark.{role}.memory", own.memory, f"{role}.memory", "1g"))
    overhead = spec.setting(f"spark.{role}.memoryOverhead", own.memory_overhead, f"{role}.memoryOverhead")
    least = _mebibytes(spec.setting(f"spark.{role}.minMemoryOverhead", default="384m"))
    memory = heap + (_mebibytes(overhead) if overhead[0] else max(int(heap * _overhead_factor(spec, role)), least))
    if role == "executor" and spec.type == "Python":
        memory += _mebibytes(spec.setting("spark.executor.pyspark.memory", default="0"))
    if role == "executor" and spec.is_on("spark.memory.offHeap.enabled"):
        memory += _mebibytes(spec.setting("spark.memory.offHeap.size", default="0"), unit="b")
    return memory


def _overhead_factor(spec: _SparkApplicationSpec, role: str) -> float:
    default = "0.4" if spec.type in ("Python", "R") else "0.1"
    text, path = spec.setting(f"spark.{role}.memoryOverheadFactor")
    if not text:
        key = "spark.kubernetes.memoryOverheadFactor"
        text, path = spec.setting(key, spec.memory_overhead_factor, "memoryOverheadFactor", default)
    if (factor := parse_float(text)) is None or not 0 <= factor <= 1000:
        raise ManifestError(path, f"{text[:100]!r} is not an overhead factor. Write a fraction, such as 0.2.")
    return factor


def _mebibytes(setting: _Setting, unit: str = "m") -> int:
    text, path = setting
    match = re.fullmatch("([0-9]{1,18})([a-z]*)", text.strip().lower())
    if not match or (match[2] or unit) not in _JVM_UNITS:
        message = f"{text[:100]!r} is not a size that Spark reads. Write a whole number and a unit, such as 512m or 4g."
        raise ManifestError(path, message)
    return int(match[1]) * _JVM_UNITS[match[2] or unit] // _MIB


def _quantity(setting: _Setting) -> str:
    text, path = setting
    try:
        parse_quantity(text)
    except QuantityError as error:
        raise ManifestError(path, str(error)) from None
    return text
