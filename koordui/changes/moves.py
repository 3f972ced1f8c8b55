"""koord-manager can be told to read another ConfigMap. What was meant for one ConfigMap never reaches another."""

from django.db.models import Q

from koordui.audit.actors import KOORDUI
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change, Pin, Schedule
from koordui.cluster.models import Cluster
from koordui.cluster.watches import SLO
from koordui.core.configmaps import ObjectName
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.web.errors import RequestRefused


def _kinds_in_config_map() -> list[str]:
    return [kind for kind, handler in HANDLERS.items() if handler.source is SLO]


def moved_problem(change: Change | Schedule) -> Problem | None:
    """Why a change cannot be applied, approved, reverted or resumed, if it was made for another ConfigMap."""
    now, kinds = str(change.cluster.policy_config_map), _kinds_in_config_map()
    if change.config_map in ("", now) or not any(operation.kind in kinds for operation in change.operations):
        return None
    message = (
        f"{str(change).capitalize()} was made for the ConfigMap {change.config_map}, but the node policies now come "
        f"from {now}. Make a new change instead."
    )
    return Problem("config_map_moved", "", "", message, (WHOLE_CLUSTER,))


def require_same_config_map(change: Change) -> None:
    if problem := moved_problem(change):
        raise RequestRefused(409, [problem])


def lent_elsewhere(cluster: Cluster) -> Q:
    """Selects the `LentObject` rows that belong to another ConfigMap."""
    return Q(kind__in=_kinds_in_config_map()) & ~Q(change__config_map__in=("", str(cluster.policy_config_map)))


def leave_config_map(cluster: Cluster, old: ObjectName) -> None:
    """Stops the pins of a ConfigMap that no longer holds the policies, and records the move."""
    new = cluster.policy_config_map
    stopped = f"It was pinned in the ConfigMap {old}, and then the node policies moved to {new}."
    Pin.objects.filter(cluster=cluster, kind__in=_kinds_in_config_map(), stopped="").update(stopped=stopped)
    if cluster.seen:
        KOORDUI.record(
            "cluster.update",
            cluster=cluster.name,
            object=cluster.name,
            before={"policy_config_map": str(old)},
            after={"policy_config_map": str(new)},
            reason=f"The node policies now come from the ConfigMap {new}.",
        )
