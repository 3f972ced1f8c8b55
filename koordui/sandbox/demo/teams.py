"""The demo's departments, groups and teams. Some teams are set up to show a situation, such as borrowing."""

from typing import NamedTuple

from quotas.engine.records import BUILT_IN, ROOT

DEPARTMENTS: dict[str, dict[str, tuple[str, ...]]] = {
    "research": {
        "foundation-models": ("llm-pretraining", "llm-finetuning", "model-evaluation"),
        "perception": ("vision", "speech"),
    },
    "product": {
        "search": ("search-ranking", "search-indexing"),
        "commerce": ("checkout", "recommendations"),
    },
    "data": {
        "analytics": ("reporting", "experimentation"),
        "pipelines": ("nightly-etl", "streaming"),
    },
    "platform": {
        "infrastructure": ("observability", "ci-runners"),
        "security": ("identity", "threat-detection"),
    },
}
BORROWER, LENDER = "search-ranking", "search-indexing"
BORROWER_STAGING = "search-staging"
OVER_LIMIT = "ci-runners"
GANG = "llm-pretraining"
BEYOND_MIN = "checkout"
KEEPS_ITS_MIN, NEEDS_MORE_MIN = "identity", "threat-detection"
SCHEDULED = "recommendations"
NON_PREEMPTIBLE = (BEYOND_MIN, KEEPS_ITS_MIN)
WAITS_FOR_VOLUME = "reporting"
FRAGMENTED = "llm-finetuning"
GPU_BORROWER, WAITING_LENDER = "speech", "vision"
LACKS_BUDGET = "model-evaluation"
LACKS_POD_GROUP = "experimentation"
BATCH_TEAM, MID_TEAM = "nightly-etl", "streaming"
GPU_TEAMS = {
    "H100": (GANG, FRAGMENTED),
    "A100": (FRAGMENTED, WAITING_LENDER, LACKS_BUDGET),
    "L4": (GPU_BORROWER, "recommendations", WAITING_LENDER),
}
COST_CENTRES = {
    "research": "cc-100",
    "foundation-models": "cc-110",
    "product": "cc-200",
    "data": "cc-300",
    "platform": "cc-400",
}
"""The quotas that have the label ``cost-centre``. Their descendants inherit it on a statement."""

_AREAS = ("billing", "maps", "mail", "video", "ads", "support", "fraud", "mobile", "logistics", "growth", "docs")
_CRAFTS = ("api", "backend", "insights", "tooling", "storage", "edge", "sync")
_TREES, _FAN_OUT, _SHARED_NAMESPACES = 4, 3, 100


class Team(NamedTuple):
    """The owner of one quota, at any level."""

    name: str
    parent: str
    namespace: str
    """The namespace of its quota and its pods."""
    is_parent: bool = False

    @property
    def labels_pods(self) -> bool:
        """A quota that lives in the namespace of its own name gets that namespace's pods with no label."""
        return self.namespace != self.name


def _fixed_teams() -> list[Team]:
    teams = []
    for department, groups in DEPARTMENTS.items():
        teams.append(Team(department, ROOT, department, is_parent=True))
        for group, names in groups.items():
            teams.append(Team(group, department, department, is_parent=True))
            teams += [Team(name, group, "training" if group == "foundation-models" else name) for name in names]
    return teams


FIXED_TEAMS = _fixed_teams()
FIXED_QUOTAS = len(FIXED_TEAMS) + len(BUILT_IN)


def organisation(quotas: int, deep: bool) -> list[Team]:
    """The fixed teams, and enough others to make that many quotas. Parents come first."""
    count = quotas - FIXED_QUOTAS
    names = [f"{_AREAS[i % len(_AREAS)]}-{_CRAFTS[i % len(_CRAFTS)]}-{i + 1}" for i in range(count)]
    return FIXED_TEAMS + [
        Team(
            name,
            parent=names[(i - _TREES) // _FAN_OUT] if deep and i >= _TREES else ROOT,
            namespace=f"tenant-{i % _SHARED_NAMESPACES + 1}",
            is_parent=deep and _TREES + i * _FAN_OUT < count,
        )
        for i, name in enumerate(names)
    ]
