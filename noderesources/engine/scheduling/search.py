"""Finds the node for each next pod with the same needs, without looking at every node each time.

The scheduler scores all the nodes of a small cluster, and a moving sample of a large one. So does this: it keeps the
scores of a window of nodes that fit, checks again only the nodes that have changed, and renews the window as it goes.
"""

from collections.abc import Sequence

from noderesources.engine.scheduling.filters import FilterPlugin, kept_by
from noderesources.engine.scheduling.pod_fit import PodFit
from noderesources.engine.scheduling.scoring import NodeScorer
from noderesources.engine.scheduling.topology import PodEvent

_WINDOW = 100
"""The scheduler scores at least this many nodes, if as many fit."""
_RENEW_EVERY = 100


class NodeSearch:
    """Every eligible node that passes the `PodFit` is in the window or in the queue."""

    def __init__(self, fit: PodFit, events: Sequence[PodEvent]) -> None:
        self._fit, self._scorer = fit, NodeScorer(fit)
        self._events, self._seen = events, len(events)
        self._window: dict[int, float] = {}
        self._queue = fit.eligibility.nodes
        if fit.needs.reservations:
            self._queue = sorted(self._queue, key=lambda node: node not in fit.reserved_nodes)
        self._picks = 0

    def best(self, topology: Sequence[FilterPlugin]) -> int | None:
        """`topology` holds the pod's filters that a pod on another node can change, so their results are not kept."""
        self._catch_up()
        self._picks += 1
        if self._picks % _RENEW_EVERY == 0 and self._queue:
            self._admit(topology)
            ranked = sorted(self._window, key=self._window.__getitem__, reverse=True)
            self._queue = self._queue + ranked[_WINDOW:]
            self._window = {node: self._window[node] for node in ranked[:_WINDOW]}
        nodes = kept_by(topology, list(self._window))
        if not nodes or (self._queue and len(self._window) + len(self._queue) <= _WINDOW):
            self._admit(topology)
            nodes = kept_by(topology, list(self._window))
        return max(nodes, key=self._window.__getitem__, default=None)

    def _catch_up(self) -> None:
        events, self._seen = self._events[self._seen :], len(self._events)
        if freed := {node for _, node, sign in events if sign < 0 and node not in self._window}:
            self._queue = sorted(freed & self._fit.eligibility.members) + [n for n in self._queue if n not in freed]
        if changed := [node for node in {node for _, node, _ in events} if node in self._window]:
            kept = kept_by(self._fit.filters, changed)
            for node in set(changed).difference(kept):
                del self._window[node]
            for node in kept:
                self._window[node] = self._scorer.score(node)

    def _admit(self, topology: Sequence[FilterPlugin]) -> None:
        """Moves up to a window's worth of nodes that pass all the filters out of the queue."""
        found: list[int] = []
        waiting: list[int] = []
        start, size = 0, _WINDOW
        while len(found) < _WINDOW and start < len(self._queue):
            batch = self._queue[start : start + size]
            allowed = kept_by(topology, batch)
            if len(allowed) < len(batch):
                waiting += sorted(set(batch).difference(allowed))
            found += kept_by(self._fit.filters, allowed)
            start, size = start + size, size * 2
        self._queue = found[_WINDOW:] + self._queue[start:] + waiting
        self._window.update((node, self._scorer.score(node)) for node in found[:_WINDOW])
