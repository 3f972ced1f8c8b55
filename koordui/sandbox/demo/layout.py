"""Plans the machines of a cluster and the pods on each. Manifests are made from these small records."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from koordui.core.quantity import MILLI, UNIT
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY, Resources
from koordui.sandbox.demo import teams
from koordui.sandbox.demo.size import Size
from koordui.sandbox.demo.teams import Team
from quotas.engine.records import DEFAULT, ROOT, SYSTEM

MI = 2**20 * UNIT
GI = 1024 * MI
CARDS = "nvidia.com/gpu"
PROD, MID, BATCH = "koord-prod", "koord-mid", "koord-batch"
GANG_MEMBERS = 4
LENT_CARDS = 2
"""How many cards the waiting lender has lent, and now asks for."""
FORBIDDEN_MODEL = "H100"
"""The team that lacks a budget has none for this model."""
_FRAGMENTS = (3, 3, 4)
"""The free cards of the first A100 nodes. The others have none."""
_CARD_SPLITS: dict[int, list[tuple[int, ...]]] = {
    3: [(2, 1)],
    4: [(4,), (2, 2)],
    5: [(4, 1), (2, 2, 1)],
    7: [(4, 2, 1)],
    8: [(4, 4), (4, 2, 2)],
}
"""The ways in which pods divide the used cards of an A100 or H100 node."""
_NODES_PER_BACKLOG_TEAM, _BACKLOG_REPLICAS = 25, 10
_KEYS = {PROD: ("cpu", "memory"), MID: (MID_CPU, MID_MEMORY), BATCH: (BATCH_CPU, BATCH_MEMORY)}
_APPS = {PROD: ("api", "worker", "cache", "gateway"), MID: ("consumer",), BATCH: ("transform", "backfill")}


WaitReason = Literal["quota", "cpu", "cards", "selector", "taint", "gang", "pod_affinity", "gated"]
"""The reasons for which the backlog of a large cluster waits."""


class NodePool(NamedTuple):
    name: str
    share: float
    cores: int
    gibibytes: int
    cpu_model: str
    ratio: float = 1
    gpu_model: str = ""
    cards: int = 0
    card_gibibytes: int = 0


_XEON, _EPYC = "Intel(R) Xeon(R) Platinum 8369B CPU @ 2.70GHz", "AMD EPYC 9654 96-Core Processor"
POOLS = (
    NodePool("general", 0.4, 64, 256, _XEON),
    NodePool("highmem", 0.15, 48, 384, _EPYC),
    NodePool("overcommit", 0.2, 32, 192, _XEON, ratio=1.5),
    NodePool("gpu-a100", 0.1, 96, 768, _XEON, gpu_model="A100", cards=8, card_gibibytes=80),
    NodePool("gpu-h100", 0.075, 128, 1024, _EPYC, gpu_model="H100", cards=8, card_gibibytes=80),
    NodePool("gpu-l4", 0.075, 48, 192, _EPYC, gpu_model="L4", cards=4, card_gibibytes=24),
)


class PlannedPod(NamedTuple):
    team: Team
    app: str
    serial: int
    millicores: int
    mebibytes: int
    priority_class: str = PROD
    gpu_model: str = ""
    cards: range = range(0)
    """The minor numbers of its cards. Only their count matters while it is pending."""
    waits_for: WaitReason | None = None
    """For a pending pod, the obstacle that its manifest or its quota must be given."""

    @property
    def name(self) -> str:
        return f"{self.team.name.removeprefix('koordinator-').removesuffix('-quota')}-{self.app}-{self.serial}"

    @property
    def request(self) -> Resources:
        cpu, memory = _KEYS[self.priority_class]
        # Mid and batch cpu is a plain count of millicores.
        request = {cpu: self.millicores * (MILLI if cpu == "cpu" else UNIT), memory: self.mebibytes * MI}
        return request | {CARDS: len(self.cards) * UNIT} if self.cards else request


@dataclass
class Machine:
    name: str
    index: int
    pool: NodePool
    stale: bool
    """Its koordlet has stopped reporting."""
    broken_cards: int
    """How many of its cards are unhealthy. They are the last ones."""
    free_cards: int
    pods: list[PlannedPod] = field(default_factory=list)

    @property
    def healthy_cards(self) -> int:
        return self.pool.cards - self.broken_cards

    @property
    def used_cards(self) -> int:
        return self.healthy_cards - self.free_cards


class Layout:
    def __init__(self, size: Size) -> None:
        self.size = size
        self.teams = teams.organisation(size.quotas, size.shape == "deep")
        self.machines = list(_machines(size.nodes))
        self._random = random.Random(size.seed)
        self._named = {team.name: team for team in self.teams}
        self._serials = itertools.count(1)
        self._owners = self._service_owners()
        self._gpu_owners = {model: itertools.cycle(names) for model, names in teams.GPU_TEAMS.items()}
        self.pending = [*self._examples(), *self._backlog()]
        per_node, spare = divmod(size.pods - len(self.pending), size.nodes)
        for machine in self.machines:
            self._populate(machine, per_node + (machine.index < spare))
        if size.enforced:
            # It takes the place of the last running pod, so that all the others are as they would be without it.
            self.machines[-1].pods.pop()
            team = self._named[teams.LACKS_BUDGET]
            self.pending.append(PlannedPod(team, "benchmark", 0, 4000, 16384, PROD, FORBIDDEN_MODEL, range(1)))

    def running(self) -> Iterator[PlannedPod]:
        return (planned for machine in self.machines for planned in machine.pods)

    def _count(self, gpu_model: str) -> int:
        return sum(machine.pool.gpu_model == gpu_model for machine in self.machines)

    def _examples(self) -> Iterator[PlannedPod]:
        """The pending pods of the fixed teams."""
        named = self._named
        # The whole gang must fit the free H100 cards, so that its quota alone holds it back.
        gang_cards = range(min(2, self._count("H100")))
        for rank in range(GANG_MEMBERS):
            yield PlannedPod(named[teams.GANG], "run-7b", rank, 4000, 32768, PROD, "H100", gang_cards)
        yield PlannedPod(named[teams.BEYOND_MIN], "payments", 0, 8000, 4096)
        yield PlannedPod(named[teams.OVER_LIMIT], "build", 0, 4000, 8192)
        yield PlannedPod(named[teams.WAITS_FOR_VOLUME], "warehouse", 0, 1000, 2048)
        yield PlannedPod(named[teams.WAITING_LENDER], "detector", 0, 4000, 16384, PROD, "L4", range(LENT_CARDS))
        for rank in range(3):
            yield PlannedPod(named[teams.LACKS_POD_GROUP], "sweep", rank, 2000, 4096, waits_for="gang")
        if self._count("A100") >= len(_FRAGMENTS):
            yield PlannedPod(named[teams.FRAGMENTED], "sft-70b", 0, 32000, 262144, PROD, "A100", range(8))

    def _backlog(self) -> Iterator[PlannedPod]:
        """One workload each for some of the other teams. No two have the same shape."""
        leaves = [team for team in self.teams[len(teams.FIXED_TEAMS) :] if not team.is_parent]
        owners = leaves[: self.size.nodes // _NODES_PER_BACKLOG_TEAM]
        for index, (team, reason) in enumerate(zip(owners, itertools.cycle(get_args(WaitReason)))):
            # An empty general node could take 60 cores.
            millicores = 60_000 if reason == "cpu" else 2000 + 500 * (index % 5)
            planned = PlannedPod(team, "rollout", 0, millicores, 2048 + 64 * index, waits_for=reason)
            if reason == "cards":
                planned = planned._replace(gpu_model="H100", cards=range(5 + index % 3))
            yield from (planned._replace(serial=rank) for rank in range(_BACKLOG_REPLICAS))

    def _service_owners(self) -> Iterator[Team]:
        """Every team in turn, and then at random, some far more often than others."""
        leaves = [team for team in self.teams if not team.is_parent]
        yield from (Team(SYSTEM, ROOT, "kube-system"), Team(DEFAULT, ROOT, "default"))
        yield from leaves
        weights = [4 if team.name == teams.BORROWER else self._random.uniform(0.5, 2) for team in leaves]
        while True:
            yield from self._random.choices(leaves, weights, k=1000)

    def _populate(self, machine: Machine, count: int) -> None:
        """The shares add up to well under the node, and under the mid and batch resources that it will get."""
        load = self._random.uniform(0.35, 0.65)
        if machine.pool.cards:
            self._add_gpu_pods(machine)
            load = 0.15
        elif not machine.stale:
            self._add(machine, [self._named[teams.BATCH_TEAM]] * max(1, count // 8), 0.1, BATCH)
            self._add(machine, [self._named[teams.MID_TEAM]] * max(1, count // 15), 0.04, MID)
        self._add(machine, list(itertools.islice(self._owners, count - len(machine.pods))), load, PROD)

    def _add(self, machine: Machine, owners: list[Team], share: float, priority_class: str) -> None:
        pool = machine.pool
        cores = pool.cores * (pool.ratio if priority_class == PROD else 1)
        weights = [self._random.choice((1, 1, 2, 4)) for _ in owners]
        unit = share / sum(weights)
        for team, weight in zip(owners, weights, strict=True):
            millicores = _round_down(1000 * cores * unit * weight, 500, 10)
            mebibytes = _round_down(1024 * pool.gibibytes * unit * weight, 1024, 16)
            app = self._random.choice(_APPS[priority_class])
            machine.pods.append(PlannedPod(team, app, next(self._serials), millicores, mebibytes, priority_class))

    def _add_gpu_pods(self, machine: Machine) -> None:
        pool, first = machine.pool, 0
        # The L4 pods go to three teams in turn, so the borrower gets the pod with two cards on every node.
        splits: Sequence[tuple[int, ...]] = [(LENT_CARDS, 1, 1)]
        if pool.gpu_model != "L4":
            splits = _CARD_SPLITS[machine.used_cards]
        for cards in self._random.choice(splits):
            team = self._named[next(self._gpu_owners[pool.gpu_model])]
            share = 0.5 * cards / pool.cards
            request = int(pool.cores * share) * 1000, int(pool.gibibytes * share) * 1024
            app = "inference" if pool.gpu_model == "L4" else "trainer"
            minors = range(first, first := first + cards)
            machine.pods.append(PlannedPod(team, app, next(self._serials), *request, PROD, pool.gpu_model, minors))


def _round_down(amount: float, step: int, fine_step: int) -> int:
    return int(amount // step * step or max(1, amount // fine_step) * fine_step)


def _machines(nodes: int) -> Iterator[Machine]:
    others = [max(1, round(nodes * pool.share)) for pool in POOLS[1:]]
    indexes = itertools.count()
    for pool, count in zip(POOLS, [nodes - sum(others), *others], strict=True):
        for number in range(1, count + 1):
            last = number == count
            name = f"{pool.name}-{number:0{len(str(nodes))}}"
            stale, broken = last and pool is POOLS[0], int(last and pool.gpu_model == "A100")
            yield Machine(name, next(indexes), pool, stale, broken, _free_cards(pool, number))


def _free_cards(pool: NodePool, number: int) -> int:
    """Half of each H100 node is free, and the L4 nodes are full."""
    if pool.gpu_model == "A100" and number <= len(_FRAGMENTS):
        return _FRAGMENTS[number - 1]
    return pool.cards // 2 if pool.gpu_model == "H100" else 0
