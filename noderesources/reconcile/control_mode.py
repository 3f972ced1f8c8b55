"""Previews and makes a cluster's switch between observe mode and control mode."""

from msgspec import Struct, structs

from koordui.cluster.models import Cluster
from koordui.cluster.workqueue import EVERYTHING, enqueue
from koordui.core.problems import Invalid, Problem, ValidationResult
from koordui.core.resources import Resources, format_resources, subtract
from koordui.db.bulk import upsert
from noderesources import snapshot
from noderesources.engine.preview import preview_control_off, preview_control_on
from noderesources.models import Node, NodeWrite
from noderesources.reconcile.write_plan import WRITE_KEY, Target

MAX_NAMED_NODES = 20


class ModePreview(Struct):
    """What a switch would write to the Nodes. ``noderesources/parts/mode_preview.html`` shows it."""

    mode: str
    nodes: int
    written: int
    """How many of the Nodes would be written."""
    first: list[str]
    """The names of the first few of those, starting with the ones that would be harmed."""
    before: Resources
    after: Resources

    @property
    def changes(self) -> Resources:
        return {name: change for name, change in sorted(subtract(self.after, self.before).items()) if change}

    def presented(self) -> dict[str, object]:
        """The preview as REST returns it."""
        return structs.asdict(self) | {"before": format_resources(self.before), "after": format_resources(self.after)}


def nothing_writes_nodes(cluster: Cluster) -> bool:
    """Whether there is no koord-manager and koordui only observes, so that no policy reaches the Nodes."""
    return cluster.mode == Cluster.Mode.OBSERVE and cluster.manager == Cluster.KoordManager.ABSENT


def has_writes(cluster: Cluster) -> bool:
    """Whether koordui would write to Nodes if the cluster were neither frozen nor held."""
    withdrawals = NodeWrite.objects.filter(cluster=cluster, target=Target.WITHDRAWAL)
    return cluster.mode == Cluster.Mode.CONTROL or withdrawals.exists()


def preview(cluster: Cluster, mode: str) -> tuple[ValidationResult, ModePreview | None]:
    """What koordui would write to the Nodes in that mode. There is no preview if the switch would be refused."""
    if mode != cluster.mode and (errors := _switch_errors(cluster, mode)):
        return ValidationResult(errors=errors), None
    inputs = snapshot.all_inputs(cluster)
    if mode == Cluster.Mode.CONTROL:
        effect = preview_control_on(inputs, snapshot.policies(cluster), cluster.config, cluster.clock)
        if note := cluster.config.manager.approximation:
            effect.validation.warnings.append(Problem("unknown_release", cluster.name, "mode", note))
    else:
        effect = preview_control_off(inputs)
    if not cluster.may_automate or cluster.manager != Cluster.KoordManager.ABSENT:
        message = (
            "koordui will not write to Nodes yet. It waits until it has read the cluster, the cluster is neither "
            "frozen nor held, and it knows that no koord-manager runs there."
        )
        effect.validation.warnings.append(Problem("writes_wait", cluster.name, "mode", message))
    first = [change.name for change in effect.changes[:MAX_NAMED_NODES]]
    return effect.validation, ModePreview(mode, effect.nodes, len(effect.changes), first, effect.before, effect.after)


def _switch_errors(cluster: Cluster, mode: str) -> list[Problem]:
    if mode != Cluster.Mode.CONTROL:
        return []
    if cluster.manager == Cluster.KoordManager.PRESENT:
        code, message = "manager_present", f"{cluster.manager_note} Two controllers would fight over the Nodes."
    elif cluster.manager == Cluster.KoordManager.UNKNOWN:
        code, message = "manager_unknown", cluster.manager_note
    elif not (cluster.synced and cluster.mirror_fresh):
        code = "manager_unknown"
        message = "koordui's copy of the cluster is out of date, so a koord-manager may be running."
    else:
        return []
    return [Problem(code, cluster.name, "mode", message)]


def switch(cluster: Cluster, mode: str) -> None:
    """Set the mode inside the caller's transaction. `cluster.mode` must still be the old one. Raises Invalid."""
    if mode == cluster.mode:
        return
    if errors := _switch_errors(cluster, mode):
        raise Invalid(errors)
    cluster.update(mode=mode)
    writes = NodeWrite.objects.filter(cluster=cluster)
    if mode == Cluster.Mode.CONTROL:
        writes.filter(target=Target.WITHDRAWAL).delete()
    else:
        # The mirror may not show the latest writes yet.
        names = set(writes.filter(target=Target.NODE).exclude(sent="").values_list("name", flat=True))
        names.update(Node.objects.filter(cluster=cluster, colocated=True).values_list("name", flat=True))
        withdrawals = [(cluster.pk, name, Target.WITHDRAWAL.value, 0) for name in sorted(names)]
        upsert(NodeWrite, WRITE_KEY, ("due",), withdrawals)
    enqueue(cluster, EVERYTHING)
