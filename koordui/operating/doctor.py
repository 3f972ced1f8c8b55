"""The checks of `koordui doctor`. They read the cluster itself, not the mirror, so they work before a first start."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
import redis
from django.conf import settings
from django.core.cache import cache
from django.db import Error, connection
from django.db.migrations.executor import MigrationExecutor

from koordui import environment
from koordui.audit import text_index
from koordui.cluster import discovery, kubeconfig, watches
from koordui.cluster.client import KubeconfigConnection, ListPage, decode
from koordui.cluster.connection import ApiError
from koordui.cluster.models import Cluster
from koordui.cluster.permissions import Permission, is_allowed, permission_lines, served_resources
from koordui.cluster.preflight import diagnose
from koordui.cluster.watches import KOORDINATOR_INSTALLATION, WATCHED_RESOURCES, WatchedResource
from koordui.core.configmaps import CONFIG_MAP, SCHEDULER_CONFIG, SLO_CONFIG
from koordui.core.installation import Components
from koordui.core.koordinator_config import KoordinatorConfig, usable_options
from koordui.core.problems import Invalid
from koordui.core.scheduler_restarts import SchedulerConfigHistory
from koordui.core.wording import counted
from koordui.operating import rbac
from koordui.sandbox.redis import Redis
from quotas.enforcement import policy
from quotas.engine.enforcement import POLICY_NAME
from quotas.watches import PRIORITY_CLASSES

OK, NOTE, FAIL = "ok", "note", "FAIL"
_NEEDED_FOR_CONTROL = (watches.SCHEDULER, watches.COMPONENTS, watches.MANAGER_LEASES, watches.WEBHOOKS)


class CheckResult(NamedTuple):
    status: str
    subject: str
    text: str


def examine(access: str, data: Path | None) -> Iterator[tuple[str, Iterable[CheckResult]]]:
    """Yields each heading with its results. `data` is the data folder, if it holds a database."""
    database, known = _database(data)
    yield "koordui", [database, _redis(data)]
    try:
        contexts = kubeconfig.cluster_names(kubeconfig.contexts(), known.values())
    except Invalid as error:
        yield "Clusters", [CheckResult(FAIL, "kubeconfig", str(error))]
        return
    for name, context in contexts.items():
        yield f"Cluster {name}", _cluster(known.get(name) or Cluster(name=name), context, access)


def _database(data: Path | None) -> tuple[CheckResult, dict[str, Cluster]]:
    if not data and not environment.text("DATABASE_URL"):
        return CheckResult(NOTE, "database", "There is none yet. `koordui up` creates it."), {}
    try:
        executor = MigrationExecutor(connection)
        if pending := executor.migration_plan(executor.loader.graph.leaf_nodes()):
            message = f"It needs {counted(len(pending), 'migration')}. Run `koordui migrate`."
            return CheckResult(FAIL, "database", message), {}
        clusters = {cluster.name: cluster for cluster in Cluster.objects.all()}
        if text_index.is_missing():
            return CheckResult(NOTE, "database", f"PostgreSQL, up to date. {text_index.MISSING}"), clusters
    except Error as error:
        return CheckResult(FAIL, "database", f"{error}\nCheck DATABASE_URL, and that its server is running."), {}
    return CheckResult(OK, "database", f"{connection.display_name}, up to date."), clusters


def _redis(data: Path | None) -> CheckResult:
    idle = CheckResult(NOTE, "Redis", "It is not running. `koordui up` starts its own.")
    external = environment.text("REDIS_URL")
    try:
        if external:
            cache.get("ping")
        elif data:
            redis.Redis.from_url(Redis(data).url, socket_connect_timeout=5, socket_timeout=5).ping()
        else:
            return idle
    except (redis.RedisError, ValueError) as error:
        advice = "Check REDIS_URL, and that its server is running."
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            advice = (
                "REDIS_URL must have a host name that is in the server's certificate. "
                "If a private CA signed it, add ?ssl_ca_certs=/path/to/ca.crt to REDIS_URL."
            )
        return CheckResult(FAIL, "Redis", f"{error}\n{advice}") if external else idle
    return CheckResult(OK, "Redis", "It is reachable.")


def _cluster(cluster: Cluster, context: str, access: str) -> Iterator[CheckResult]:
    try:
        checks = _ClusterChecks(cluster, context)
        yield checks.connectivity()
        checks.read_installation()
        yield from checks.permissions("control" if cluster.mode == Cluster.Mode.CONTROL else access)
        yield checks.identity()
        yield from checks.crds()
        yield from checks.configuration()
        yield checks.manager()
        yield checks.budgets()
    except ApiError as error:
        yield CheckResult(FAIL, "connection", error.explained)
    if cluster.pk:
        problem = _mirror_problem(cluster)
        yield CheckResult(NOTE if problem else OK, "koordui's copy", problem or "It is up to date.")


def _mirror_problem(cluster: Cluster) -> str:
    if cluster.held:
        return "Pins, loans and control mode are on hold. Resume them in the cluster's settings."
    if not cluster.mirror_fresh:
        return f"It is out of date. {cluster.error or 'Check that the watcher is running.'}"
    if not cluster.fresh:
        return "It is up to date, but the computed values are not. Check that the compute worker and Redis are running."
    return ""


def _how_to_grant(missing: list[Permission], or_in_chart: str) -> str:
    lines = permission_lines(missing)
    return "\n".join([f"Grant koordui's account these permissions{or_in_chart}:", *lines]) if missing else "Granted."


class _ClusterChecks:
    def __init__(self, cluster: Cluster, context: str) -> None:
        self.cluster, self.connection = cluster, KubeconfigConnection(context)
        self.unreadable: set[str] = set()
        self.records: dict[WatchedResource[Any], dict[str, Any]] = {}

    def _post(self, path: str, body: object) -> bytes:
        with self.connection.open("POST", path, msgspec.json.encode(body), "application/json") as response:
            return response.data

    def read_installation(self) -> None:
        """Finds Koordinator's objects as the watcher would. What it learns is set on the cluster, and not saved."""
        cluster, history = self.cluster, self.cluster.scheduler_config
        self.records = {watches.COMPONENTS: self._records(watches.COMPONENTS)}
        if watches.COMPONENTS.name not in self.unreadable:
            components = Components.among(self.records[watches.COMPONENTS].values())
            locations = discovery.locations_from(components, history.in_effect)
            if locations.scheduler_config != cluster.located.scheduler_config:
                history = SchedulerConfigHistory()
            cluster.assign(locations=locations)
        others = (resource for resource in discovery.SOURCES if resource is not watches.COMPONENTS)
        self.records |= {resource: self._records(resource.at(cluster)) for resource in others}
        if watches.SCHEDULER.name not in self.unreadable:
            history = discovery.scheduler_history(history, self.records, time.time())
        cluster.assign(scheduler_config=history)

    def _records(self, resource: WatchedResource[Any]) -> dict[str, Any]:
        try:
            document = self.connection.read(f"{resource.path}?{urlencode(resource.query)}")
        except ApiError as error:
            if error.transient:
                raise
            self.unreadable.add(resource.name)
            return {}
        objects = (decode(resource.kind, item) for item in msgspec.json.decode(document, type=ListPage).items)
        return {live.metadata.key: live.record for live in objects}

    def connectivity(self) -> CheckResult:
        version = msgspec.json.decode(self.connection.read("/version"))["gitVersion"]
        return CheckResult(OK, "connection", f"Kubernetes {version} at {self.connection.host}.")

    def identity(self) -> CheckResult:
        uid = self.connection.cluster_uid()
        if self.cluster.uid in ("", uid):
            return CheckResult(OK, "identity", f"The UID of kube-system is {uid}.")
        remedy = f"Correct the kubeconfig or, if the cluster was rebuilt, run `koordui rebind {self.cluster.name}`."
        return CheckResult(FAIL, "identity", f"This is not the cluster that koordui knows by that name. {remedy}")

    def permissions(self, wanted: str) -> Iterator[CheckResult]:
        levels = rbac.by_level(self.cluster)
        needed = list(levels)[: list(levels).index(wanted) + 1]
        # In control mode, koordui must be sure how Koordinator is installed, and that no koord-manager runs.
        resources = set(WATCHED_RESOURCES.values()) - set(_NEEDED_FOR_CONTROL if wanted == "control" else ())
        optional = {
            permission
            for resource in resources
            if resource.optional
            for permission in rbac.to_mirror(resource.at(self.cluster))
        }
        for level, required in levels.items():
            missing = self._missing(required)
            status = OK if not missing else FAIL if level in needed and not optional.issuperset(missing) else NOTE
            yield CheckResult(status, f"{level} access", _how_to_grant(missing, self._or_in_chart(level, missing)))
        for switch, required in rbac.by_switch().items():
            missing = self._missing(required)
            text = _how_to_grant(missing, f", or set {switch}=true in the Helm chart")
            in_use = self.cluster.enforce_budgets and not set(missing).isdisjoint(policy.PERMISSIONS)
            yield CheckResult(OK if not missing else FAIL if in_use else NOTE, f"{switch} access", text)

    def _missing(self, required: list[Permission]) -> list[Permission]:
        return [permission for permission in required if not is_allowed(self._post, permission)]

    def _or_in_chart(self, level: str, missing: list[Permission]) -> str:
        """The values with which the chart grants these permissions. Empty if it cannot."""
        policies, scheduler_config = self.cluster.policy_config_map, self.cluster.located.scheduler_config
        values = [f"access={level}"]
        if any(permission.resource == CONFIG_MAP.plural for permission in missing):
            scheduler = Components.among(self.records[watches.COMPONENTS].values()).scheduler
            # The chart has a Role in only one namespace.
            if scheduler and scheduler.config_map and scheduler_config.namespace != policies.namespace:
                return ""
            pairs = {
                "koordinatorNamespace": (policies.namespace, settings.KOORDINATOR_NAMESPACE),
                "policyConfigMap": (policies.name, SLO_CONFIG),
                "schedulerConfigMap": (scheduler_config.name, SCHEDULER_CONFIG),
            }
            values += (f"{name}={value}" for name, (value, usual) in pairs.items() if value != usual)
        return f", or set {' and '.join(values)} in the Helm chart"

    def crds(self) -> Iterator[CheckResult]:
        for resource in WATCHED_RESOURCES.values():
            if "." not in resource.kind.api_version or resource in (*KOORDINATOR_INSTALLATION, PRIORITY_CLASSES):
                continue
            subject = f"CRD {resource.kind.name}"
            if resource.kind.plural in served_resources(self.connection.read, resource.kind.api_version):
                yield CheckResult(OK, subject, "Installed.")
            elif problem := diagnose(resource, ApiError(404, "")):
                yield CheckResult(FAIL, subject, problem.message)
            else:
                yield CheckResult(
                    NOTE, subject, "It is not installed, and koordui works without it. Koordinator's chart installs it."
                )

    def configuration(self) -> Iterator[CheckResult]:
        options = discovery.detected_options(self.records, self.cluster.scheduler_config.in_effect)
        options |= usable_options(self.cluster.overrides)
        config, defaults = KoordinatorConfig().with_options(options), KoordinatorConfig()
        if "version" not in options:
            remedy = "If it runs another version, set that in the cluster's settings."
            warning = f"No Deployment shows its version, so {defaults.version} is assumed. {remedy}"
        else:
            warning = config.approximation
        releases = config.version + (f", with koord-manager {config.manager_version}" if config.manager_version else "")
        notes = list(discovery.notes(self.cluster, self.records, watches.SCHEDULER.name in self.unreadable))
        if warning or not any(note.code == "vendor_build" for note in notes):
            yield CheckResult(NOTE if warning else OK, "Koordinator", warning or releases)
        yield from (CheckResult(NOTE, "Koordinator", note.message) for note in notes)
        if watches.SLO.name not in self.unreadable:
            exists = "" if self.records[watches.SLO] else ", which does not exist yet"
            yield CheckResult(OK, "node policies", f"In the ConfigMap {self.cluster.policy_config_map}{exists}.")
        changed = [
            f"{name}={msgspec.json.encode(value).decode()}"
            for name, value in sorted(options.items())
            if name not in ("version", "managerVersion") and defaults.with_options({name: value}) != defaults
        ]
        yield CheckResult(OK, "gates and arguments", ", ".join(changed) or "All at their defaults.")

    def budgets(self) -> CheckResult:
        enforcing = self.cluster.enforce_budgets
        if problem := policy.api_problem(self.connection.read):
            return CheckResult(FAIL if enforcing else NOTE, "budgets", f"They are only reported. {problem}")
        version = policy.served_version(self.connection.read)
        try:
            found = len(policy.read_objects(self.connection.read, version)) == len(policy.KINDS)
        except ApiError as error:
            if error.status != 403:
                raise
            return CheckResult(FAIL if enforcing else NOTE, "budgets", "koordui may not read the policy for them.")
        if found == enforcing:
            return CheckResult(OK, "budgets", "They are enforced." if found else "They are reported, and not enforced.")
        if enforcing:
            remedy = "Check that the control worker is running, and that the cluster is not on hold."
            return CheckResult(FAIL, "budgets", f"The policy {POLICY_NAME} or its binding is missing. {remedy}")
        text = f"The policy {POLICY_NAME} gates new GPU pods, and this koordui does not release them."
        return CheckResult(FAIL, "budgets", f"{text} Adopt it or remove it in the cluster's settings.")

    def manager(self) -> CheckResult:
        controlling = self.cluster.mode == Cluster.Mode.CONTROL
        if found := discovery.manager_evidence(self.records):
            return CheckResult(OK, "koord-manager", f"{found} It writes the Nodes, and koordui observes.")
        if self.unreadable & discovery.MANAGER_EVIDENCE:
            text = "koordui cannot tell whether it runs, so it writes no Node. Grant it full read-only access."
            return CheckResult(FAIL if controlling else NOTE, "koord-manager", text)
        if controlling:
            return CheckResult(OK, "koord-manager", "There is none, and koordui writes the Nodes.")
        return CheckResult(
            NOTE, "koord-manager", "There is none, so node policies have no effect. Install it, or use control mode."
        )
