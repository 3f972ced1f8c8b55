"""The record of a Deployment: whether it runs koord-manager or koord-scheduler, and what its flags say.

The record holds only what koordui needs. The environment and all other arguments can hold secrets, and are dropped.
"""

import posixpath
import re
from collections.abc import Iterator

from msgspec import Struct, field

from koordui.core.command_lines import arguments_of, expand, flag_values
from koordui.core.configmaps import KOORDINATOR_NAMESPACE, SCHEDULER_CONFIG, SLO_CONFIG, ObjectName
from koordui.core.feature_gates import parse_gates
from koordui.core.kinds import ApiStruct, Kind, Metadata
from koordui.core.scheduler_profiles import SCHEDULER
from koordui.core.selectors import is_dns_label, is_dns_subdomain

MANAGER = "koord-manager"
APP_LABEL = "koord-app"

_ACK_MANAGERS = ("ack-koord-manager", "ack-slo-manager")
_ACK_POLICIES = ObjectName("kube-system", "ack-slo-config")
"""Alibaba's documentation names this ConfigMap, but no flag. So it applies unless a flag names another."""
_NAME_ENDINGS = {MANAGER: (MANAGER, *_ACK_MANAGERS), SCHEDULER: (SCHEDULER,)}


class KoordinatorDeployment(Struct, frozen=True, omit_defaults=True):
    key: str
    app: str
    """`MANAGER` or `SCHEDULER`. It is empty for any other Deployment."""
    version: str
    gates: dict[str, bool]
    is_ack: bool = False
    """Whether it is Alibaba's own build."""
    scaled_to_zero: bool = False
    config_map: ObjectName | None = None
    """The ConfigMap that the program reads, if the Deployment shows it."""
    config_map_hidden: bool = False
    """The flags name a configuration, but koordui cannot tell which ConfigMap that is."""
    config_key: str = SCHEDULER_CONFIG
    """For the scheduler, the key that holds its configuration."""
    container: str = ""
    pod_labels: dict[str, str] = {}
    """For the scheduler, the labels by which its pods are found."""


class _FieldRef(ApiStruct):
    field_path: str = ""


class _ValueFrom(ApiStruct):
    field_ref: _FieldRef = field(default_factory=_FieldRef)


class _EnvVar(ApiStruct):
    name: str = ""
    value: str = ""
    value_from: _ValueFrom | None = None


class _VolumeMount(ApiStruct):
    name: str = ""
    mount_path: str = ""
    sub_path: str = ""


class _ComponentContainer(ApiStruct):
    name: str = ""
    image: str = ""
    command: list[str] = []
    args: list[str] = []
    working_dir: str = ""
    env: list[_EnvVar] = []
    volume_mounts: list[_VolumeMount] = []


class _KeyToPath(ApiStruct):
    key: str = ""
    path: str = ""


class _ConfigMapSource(ApiStruct):
    name: str = ""
    items: list[_KeyToPath] = []


class _Projection(ApiStruct):
    config_map: _ConfigMapSource | None = None


class _ProjectedVolume(ApiStruct):
    sources: list[_Projection] = []


class _ComponentVolume(_Projection):
    name: str = ""
    projected: _ProjectedVolume = field(default_factory=_ProjectedVolume)


class _ComponentPodSpec(ApiStruct):
    containers: list[_ComponentContainer] = []
    volumes: list[_ComponentVolume] = []


class _ComponentPodTemplate(ApiStruct):
    metadata: Metadata = field(default_factory=Metadata)
    spec: _ComponentPodSpec = field(default_factory=_ComponentPodSpec)


class _DeploymentSelector(ApiStruct):
    match_labels: dict[str, str] = {}


class _DeploymentSpec(ApiStruct):
    template: _ComponentPodTemplate
    replicas: int = 1
    selector: _DeploymentSelector = field(default_factory=_DeploymentSelector)


class _Deployment(ApiStruct):
    metadata: Metadata
    spec: _DeploymentSpec


def _repository_and_tag(image: str) -> tuple[str, str]:
    """The last part of the repository, without the registry and its port."""
    repository, _, tag = posixpath.basename(image.partition("@")[0]).partition(":")
    return repository, tag


def _recognise(deployment: _Deployment) -> tuple[str, _ComponentContainer] | None:
    """A container's image or command tells best. After that come the chart's label and the Deployment's name."""
    meta, containers = deployment.metadata, deployment.spec.template.spec.containers
    for app, endings in _NAME_ENDINGS.items():
        for container in containers:
            names = _repository_and_tag(container.image)[0], *container.command[:1]
            if any(name.endswith(endings) for name in names):
                return app, container
    for app, endings in _NAME_ENDINGS.items():
        if containers and (meta.labels.get(APP_LABEL) in endings or meta.name in endings):
            named = (container for container in containers if container.name in (app, app.removeprefix("koord-")))
            return app, next(named, containers[0])
    return None


def _environment(deployment: _Deployment, container: _ComponentContainer) -> dict[str, str]:
    """The variables whose values the Deployment itself shows. Those from Secrets and ConfigMaps are left out."""
    pod = deployment.spec.template.metadata
    fields = {"metadata.namespace": deployment.metadata.namespace}
    fields |= {f"metadata.labels['{key}']": value for key, value in pod.labels.items()}
    fields |= {f"metadata.annotations['{key}']": value for key, value in pod.annotations.items()}
    environment: dict[str, str] = {}
    for variable in container.env:
        if not variable.value_from:
            environment[variable.name] = expand(variable.value, environment)
        elif value := fields.get(variable.value_from.field_ref.field_path):
            environment[variable.name] = value
        else:
            environment.pop(variable.name, None)
    return environment


def _policy_config_map(flags: dict[str, list[str]], is_ack: bool) -> ObjectName | None:
    default = _ACK_POLICIES if is_ack else ObjectName(KOORDINATOR_NAMESPACE, SLO_CONFIG)
    namespace = flags.get("config-namespace", [default.namespace])[-1]
    name = flags.get("slo-config-name", [default.name])[-1]
    return ObjectName(namespace, name) if is_dns_label(namespace) and is_dns_subdomain(name) else None


def _sources_of(path: str, container: _ComponentContainer, pod: _ComponentPodSpec) -> Iterator[tuple[str, str]]:
    """The name and the key of each ConfigMap that can provide a file. Only the innermost mount counts."""
    path = posixpath.normpath(posixpath.join(container.working_dir or "/", path))
    mounts = {
        directory: mount
        for mount in container.volume_mounts
        if f"{path}/".startswith(directory := mount.mount_path.rstrip("/") + "/")
    }
    if not mounts:
        return
    mount = mounts[directory := max(mounts, key=len)]
    file = posixpath.normpath(posixpath.join(mount.sub_path, path[len(directory) :]))
    for volume in (volume for volume in pod.volumes if volume.name == mount.name):
        sources = [part.config_map for part in (volume, *volume.projected.sources) if part.config_map]
        yield from ((source.name, item.key) for source in sources for item in source.items if item.path == file)
        yield from ((source.name, file) for source in sources if not source.items and "/" not in file)


def _deployment_record(deployment: _Deployment) -> KoordinatorDeployment:
    meta, spec = deployment.metadata, deployment.spec
    if not (recognised := _recognise(deployment)):
        return KoordinatorDeployment(meta.key, "", "", {})
    app, container = recognised
    flags = flag_values(arguments_of(container.command + container.args, _environment(deployment, container)), app)
    repository, tag = _repository_and_tag(container.image)
    version = re.match(r"v?([0-9]{1,3}\.[0-9]{1,3}(\.[0-9]{1,3})?)(?![0-9.])", tag)
    is_ack = meta.name in _ACK_MANAGERS or repository in _ACK_MANAGERS or bool(re.search(r"-ack[0-9.]", tag))
    # The versions of ack-koordinator's predecessor are not Koordinator's.
    version = None if repository == "ack-slo-manager" else version
    config_map, key = None, SCHEDULER_CONFIG
    if app == MANAGER:
        config_map = _policy_config_map(flags, is_ack)
    elif "config" in flags:
        name, key = next(_sources_of(flags["config"][-1], container, spec.template.spec), ("", key))
        config_map = ObjectName(meta.namespace, name) if is_dns_subdomain(name) else None
    return KoordinatorDeployment(
        meta.key,
        app,
        f"v{version[1]}" if version else "",
        parse_gates(flags.get("feature-gates", ())),
        is_ack=is_ack,
        scaled_to_zero=spec.replicas == 0,
        config_map=config_map,
        config_map_hidden=not config_map and (app == MANAGER or "config" in flags),
        config_key=key,
        container=container.name,
        pod_labels=(spec.selector.match_labels or spec.template.metadata.labels) if app == SCHEDULER else {},
    )


DEPLOYMENT = Kind("Deployment", "apps/v1", "deployments", _Deployment, KoordinatorDeployment, _deployment_record)
