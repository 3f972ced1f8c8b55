"""PodTopologySpread and InterPodAffinity: the filters that count pods across a topology domain, such as a zone."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import msgspec

from koordui.core.constraints import NodeRequirement, PodAffinityTerm, SpreadConstraint
from koordui.core.pods import Pod
from koordui.core.selectors import Selector
from koordui.core.wording import counted, listed
from noderesources.engine.scheduling.eligibility import NodeRules, nodes_that, selector_of, tolerations_of
from noderesources.engine.scheduling.filters import FilterPlugin, IncurableFilter, PodView, rejected
from noderesources.engine.scheduling.snapshot import NodeSnapshot

PodEvent = tuple[Pod, int, int]
"""A pod, a node, and 1 if the pod comes to the node or -1 if it leaves."""


class DomainCounts:
    """How many selected pods each value of a topology key has. It follows the events of a simulation."""

    def __init__(
        self, domains: list[str | None], selects: Callable[[Pod, int], bool], events: Sequence[PodEvent]
    ) -> None:
        self.domains = domains
        """The value of the key on each node."""
        self._selects, self._events, self._seen = selects, events, 0
        self.on_node = [0] * len(domains)
        self._pods: dict[str | None, int] = {}
        self._frequency: dict[int, int] = {}
        """For each number of pods above zero, how many domains have that many."""

    def count(self, events: Iterable[PodEvent]) -> None:
        pods, frequency = self._pods, self._frequency
        for pod, node, sign in events:
            if (domain := self.domains[node]) is None or not self._selects(pod, node):
                continue
            self.on_node[node] += sign
            if before := pods.pop(domain, 0):
                frequency[before] -= 1
                if not frequency[before]:
                    del frequency[before]
            if after := before + sign:
                pods[domain] = after
                frequency[after] = frequency.get(after, 0) + 1

    def current(self) -> dict[str | None, int]:
        """Only the domains that have pods."""
        if self._seen < len(self._events):
            self.count(self._events[self._seen :])
            self._seen = len(self._events)
        return self._pods

    def fewest(self, domains: int) -> int:
        """The pods of the emptiest domain, if there are this many domains."""
        return min(self._frequency, default=0) if len(self.current()) >= domains else 0


def _is_counted(selector: Selector | None) -> bool:
    """Topology spread counts no pods for an empty selector."""
    return selector is not None and bool(selector.label_keys)


class SpreadFilter(FilterPlugin):
    plugin, code = "PodTopologySpread", "spread"

    def __init__(self, constraint: SpreadConstraint, counts: DomainCounts, domains: int, pod: Pod) -> None:
        self._constraint, self._counts, self._domains = constraint, counts, domains
        self._itself = constraint.label_selector is not None and constraint.label_selector.matches(pod.labels)
        self.label = f"keep the pods evenly spread over {constraint.topology_key}"

    def _fewest(self) -> int:
        return self._counts.fewest(self._domains) if self._domains >= self._constraint.min_domains else 0

    def keep(self, nodes: list[int]) -> list[int]:
        most = self._constraint.max_skew + self._fewest() - self._itself
        domains, pods = self._counts.domains, self._counts.current()
        closed = {None, *(domain for domain, count in pods.items() if count > most)} if len(pods) < len(nodes) else None
        if closed and most >= 0:
            return [node for node in nodes if domains[node] not in closed]
        return [node for node in nodes if domains[node] is not None and pods.get(domains[node], 0) <= most]

    def curable(self, nodes: list[int]) -> list[int]:
        counts = self._counts
        most, pods = self._constraint.max_skew + self._fewest() - self._itself, counts.current()
        return [
            node
            for node in nodes
            if (domain := counts.domains[node]) is not None and pods.get(domain, 0) - counts.on_node[node] <= most
        ]

    def explain(self, tried: list[int], kept: list[int]) -> str:
        key, constraint, sentences = self._constraint.topology_key, self._constraint, []
        unlabelled = sum(self._counts.domains[node] is None for node in tried)
        if skewed := len(tried) - len(kept) - unlabelled:
            sentences.append(
                f"On {counted(skewed, 'node')}, the pod would break its topology spread constraint: one {key} may have "
                f"at most {counted(constraint.max_skew, 'pod')} more than the one with the fewest, "
                f"which has {self._fewest():,}."
            )
            if self._domains < constraint.min_domains:
                sentences.append(
                    f"The fewest counts as 0, because minDomains is {constraint.min_domains:,} and the nodes have only "
                    f"{counted(self._domains, 'value')} of that label."
                )
        if unlabelled:
            subject = nodes_that(unlabelled, "lacks", "lack")
            sentences.append(f"{subject} the label {key}, which the pod's topology spread constraint needs.")
        return " ".join(sentences)


class PodAffinityFilter(IncurableFilter):
    plugin, code, label = "InterPodAffinity", "pod_affinity", "are near the pods that it must run with"

    def __init__(self, counts: dict[str, DomainCounts], selects_itself: bool) -> None:
        self._counts, self._selects_itself = counts, selects_itself

    def _has_pods(self) -> bool:
        return any(counts.current() for counts in self._counts.values())

    def keep(self, nodes: list[int]) -> list[int]:
        is_first = not self._has_pods() and self._selects_itself
        for counts in self._counts.values():
            domains, pods = counts.domains, counts.current()
            nodes = [node for node in nodes if domains[node] in pods or (is_first and domains[node] is not None)]
        return nodes

    def explain(self, tried: list[int], kept: list[int]) -> str:
        keys, number = " and ".join(self._counts), len(tried) - len(kept)
        if self._has_pods():
            subject = nodes_that(number, "is", "are")
            return f"{subject} not in the same {keys} as a pod that the pod's affinity selects."
        if self._selects_itself:
            return f"{nodes_that(number, 'lacks', 'lack')} the label {keys}, which the pod's affinity needs."
        return f"The pod's affinity requires another pod in the same {keys}, but no pod that it selects runs in any."


class AntiAffinityFilter(FilterPlugin):
    plugin, code, label = "InterPodAffinity", "pod_affinity", "are away from the pods that it must avoid"

    def __init__(self, counts: list[tuple[str, DomainCounts]]) -> None:
        self._counts = counts

    def keep(self, nodes: list[int]) -> list[int]:
        for _, counts in self._counts:
            domains, pods = counts.domains, counts.current()
            nodes = [node for node in nodes if domains[node] not in pods]
        return nodes

    def curable(self, nodes: list[int]) -> list[int]:
        for _, counts in self._counts:
            domains, pods = counts.domains, counts.current()
            nodes = [node for node in nodes if pods.get(domains[node], 0) <= counts.on_node[node]]
        return nodes

    def explain(self, tried: list[int], kept: list[int]) -> str:
        nodes = rejected(tried, kept)
        keys = {key for key, counts in self._counts if any(counts.domains[node] in counts.current() for node in nodes)}
        subject = nodes_that(len(nodes), "is", "are")
        return f"{subject} in the same {listed(keys)} as a pod that the pod's anti-affinity selects."


class ExistingAntiAffinityFilter(FilterPlugin):
    """Other pods' anti-affinity keeps the pod away from them, even if the pod has none of its own."""

    plugin, code, label = "InterPodAffinity", "pod_affinity", "are away from the pods that must avoid it"

    def __init__(self, topology: "Topology", pod: Pod, view: PodView) -> None:
        self._topology, self._pod, self._view = topology, pod, view
        snapshot = topology.snapshot
        by_namespace = snapshot.anti_affinity_by_namespace
        keys = (*by_namespace.get(pod.namespace, ()), *by_namespace.get(None, ()))
        self._terms = {key: term for key in keys if snapshot.selects(term := snapshot.anti_affinity[key].term, pod)}
        self._seen = 0

    def _selecting(self) -> dict[bytes, PodAffinityTerm]:
        topology = self._topology
        if self._seen < len(topology.new_terms):
            new = topology.new_terms[self._seen :]
            self._terms |= {key: term for key, term in new if topology.snapshot.selects(term, self._pod)}
            self._seen = len(topology.new_terms)
        return self._terms

    @property
    def applies(self) -> bool:
        return bool(self._selecting())

    def _closed(self, key: bytes, term: PodAffinityTerm) -> Counter[str]:
        pods = self._topology.pods_with(key)
        if not self._view.reserved_nodes:
            return pods
        domains = self._topology.snapshot.index.labels[term.topology_key]
        return pods - Counter(
            domain
            for node in self._view.reserved_nodes
            for hold in self._view.usable_holds(node)
            if term in hold.reservation.pod.pod_anti_affinity and (domain := domains[node]) is not None
        )

    def keep(self, nodes: list[int]) -> list[int]:
        for key, term in self._selecting().items():
            domains, closed = self._topology.snapshot.index.labels[term.topology_key], self._closed(key, term)
            nodes = [node for node in nodes if domains[node] not in closed]
        return nodes

    def curable(self, nodes: list[int]) -> list[int]:
        infos = self._view.table.infos
        with_terms = {node for node in nodes if infos[node].anti_affinity}
        kept = with_terms.union(self.keep(nodes))
        return [node for node in nodes if node in kept]

    def explain(self, tried: list[int], kept: list[int]) -> str:
        labels, nodes = self._topology.snapshot.index.labels, rejected(tried, kept)
        keys = {
            term.topology_key
            for key, term in self._selecting().items()
            if not self._closed(key, term).keys().isdisjoint(labels[term.topology_key][node] for node in nodes)
        }
        subject = nodes_that(len(nodes), "is", "are")
        return f"{subject} in the same {listed(keys)} as another pod whose anti-affinity selects this pod."


class Topology:
    """Where the pods are in one simulation. Pods with the same terms share their counts."""

    def __init__(self, snapshot: NodeSnapshot) -> None:
        self.snapshot = snapshot
        self.events: list[PodEvent] = []
        """It only grows: an event is undone by adding its opposite."""
        self.new_terms: list[tuple[bytes, PodAffinityTerm]] = []
        """The anti-affinity terms that no pod of the snapshot has."""
        self._pods_with: dict[bytes, Counter[str]] = {}
        self._counts: dict[bytes, tuple[DomainCounts, int]] = {}

    def pods_with(self, key: bytes) -> Counter[str]:
        """For each domain, how many pods have this anti-affinity term."""
        return self._pods_with[key] if key in self._pods_with else self.snapshot.anti_affinity[key].pods

    def record(self, events: Sequence[PodEvent]) -> None:
        self.events += events
        for pod, node, sign in events:
            for term in pod.pod_anti_affinity:
                self._count_term(term, node, sign)

    def _count_term(self, term: PodAffinityTerm, node: int, sign: int) -> None:
        if (domain := self.snapshot.index.labels[term.topology_key][node]) is None:
            return
        if (key := msgspec.json.encode(term)) not in self._pods_with:
            if not (existing := self.snapshot.anti_affinity.get(key)):
                self.new_terms.append((key, term))
            self._pods_with[key] = Counter(existing.pods if existing else ())
        pods = self._pods_with[key]
        pods[domain] += sign
        if not pods[domain]:
            del pods[domain]

    def filters(self, pod: Pod, view: PodView) -> list[FilterPlugin]:
        filters: list[FilterPlugin] = [
            SpreadFilter(constraint, *self._spread_counts(constraint, pod, view), pod) for constraint in pod.spread
        ]
        if terms := pod.pod_affinity:
            counts = {term.topology_key: self._counts_of(term.topology_key, terms, view)[0] for term in terms}
            filters.append(PodAffinityFilter(counts, all(self.snapshot.selects(term, pod) for term in terms)))
        if terms := pod.pod_anti_affinity:
            avoided = [(term.topology_key, self._counts_of(term.topology_key, (term,), view)[0]) for term in terms]
            filters.append(AntiAffinityFilter(avoided))
        filters.append(ExistingAntiAffinityFilter(self, pod, view))
        return [found for found in filters if view.profile.enabled("filter", found.plugin)]

    def _spread_counts(self, constraint: SpreadConstraint, pod: Pod, view: PodView) -> tuple[DomainCounts, int]:
        selector = constraint.label_selector if _is_counted(constraint.label_selector) else None
        labelled = tuple(NodeRequirement(other.topology_key, "Exists") for other in pod.spread)
        included = NodeRules(
            tolerations=tolerations_of(pod) if constraint.honor_taints else None,
            labels=labelled + (selector_of(pod) if constraint.honor_affinity else ()),
            affinity=pod.node_affinity if constraint.honor_affinity else None,
        )
        term = PodAffinityTerm(label_selector=selector, namespaces=(pod.namespace,))
        return self._counts_of(constraint.topology_key, (term,), view, included)

    def _counts_of(
        self, key: str, terms: Sequence[PodAffinityTerm], view: PodView, included: NodeRules | None = None
    ) -> tuple[DomainCounts, int]:
        """Counts the pods that all the terms select. For topology spread, that is only on the `included` nodes, whose
        number of domains comes second."""
        snapshot, needs = self.snapshot, view.needs
        own = sorted(
            record.name
            for record in snapshot.reservations
            if needs.ignores_reservations or record.name in needs.reservations
        )
        if (name := msgspec.json.encode((key, terms, own, included))) in self._counts:
            return self._counts[name]
        # The scheduler takes the pods that stand for a pod's own Reservations off their nodes.
        hidden = {id(record.pod) for record in snapshot.reservations if record.name in own}
        domains = snapshot.index.labels[key]
        nodes = None if included is None else snapshot.eligibility(included).members

        def selects(pod: Pod, node: int) -> bool:
            for term in terms:
                if not snapshot.selects(term, pod):
                    return False
            return id(pod) not in hidden and (nodes is None or (node in nodes and pod.deleted is None))

        counts = DomainCounts(domains, selects, self.events)
        counts.count((pod, snapshot.index.positions[pod.node], 1) for pod in snapshot.selected_by(terms[0]))
        self._counts[name] = counts, len(set(map(domains.__getitem__, nodes or ())))
        return self._counts[name]
