"""Plans the machines of a cluster and the pods on each. Manifests are made from these small records."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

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
GANG_MEMBERS, GANG_CARDS = 4, 2
_KEYS = {PROD: ("cpu", "memory"), MID: (MID_CPU, MID_MEMORY), BATCH: (BATCH_CPU, BATCH_MEMORY)}
_APPS = {PROD: ("api", "worker", "cache", "gateway"), MID: ("consumer",), BATCH: ("transform", "backfill")}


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
    pods: list[PlannedPod] = field(default_factory=list)

    @property
    def healthy_cards(self) -> int:
        return self.pool.cards - self.broken_cards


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
        self.pending = self._pending()
        per_node, spare = divmod(size.pods - len(self.pending), size.nodes)
        for machine in self.machines:
            self._populate(machine, per_node + (machine.index < spare))

    def running(self) -> Iterator[PlannedPod]:
        return (planned for machine in self.machines for planned in machine.pods)

    def _pending(self) -> list[PlannedPod]:
        named = self._named
        return [
            *(
                PlannedPod(named[teams.GANG], "run-7b", rank, 4000, 32768, gpu_model="H100", cards=range(GANG_CARDS))
                for rank in range(GANG_MEMBERS)
            ),
            PlannedPod(named[teams.BEYOND_MIN], "payments", 0, 8000, 4096),
            PlannedPod(named[teams.OVER_LIMIT], "build", 0, 4000, 8192),
            PlannedPod(named[teams.WAITS_FOR_VOLUME], "warehouse", 0, 1000, 2048),
        ]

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
        # Half of the H100 cards stay free, so that the quota alone holds the gang back.
        layouts = {"H100": [(4,), (2, 2)], "A100": [(4, 2), (2, 2, 1), (4, 2, 1)], "L4": [(1, 1), (1, 1, 1), (2, 1)]}
        for cards in self._random.choice(layouts[pool.gpu_model]):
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
            yield Machine(name, next(indexes), pool, last and pool is POOLS[0], int(last and pool.gpu_model == "A100"))
