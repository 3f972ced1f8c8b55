"""The one table of what each release of Koordinator does. No other code compares versions.

Engines ask ``config.manager.has(Capability.X)`` about koord-manager, which computes node resources and runs the
webhooks, and ``config.scheduler.has(Capability.X)`` about koord-scheduler. See `KoordinatorConfig`.
"""

import re
from enum import Enum, unique
from functools import lru_cache
from itertools import dropwhile

from msgspec import Struct

MAIN = "main"
KNOWN_RELEASES = ("v1.5", "v1.6", "v1.7", "v1.8")
"""The releases whose results koordui reproduces exactly, oldest first."""


def _number(version: str) -> tuple[int, ...]:
    """Major and minor version. ``main`` counts as the release after the newest known one."""
    if version == MAIN:
        major, minor = _number(KNOWN_RELEASES[-1])
        return major, minor + 1
    return tuple(map(int, version[1:].split(".")[:2]))


@unique
class Capability(Enum):
    """Each row gives the first release that has it, what it is, and the first release that lacks it again, if any.

    A row that ends also says what changes then. koord-manager's rows come before koord-scheduler's.
    """

    # koord-manager: mid resources
    MID_LIMITED_TO_UNUSED = "v1.6", "Mid resources are limited to what the node does not use."
    MID_UNALLOCATED_SHARE = "v1.6", "Mid resources can include a share of what prod pods have not requested."
    MID_CAP_OF_CAPACITY = "v1.6", "The cap on mid resources is a share of the node's capacity, not of its allocatable."
    MID_WITHOUT_RECLAIMABLE = "v1.6", "A node offers mid resources even if koordlet has no forecast for prod pods."
    MID_CAP_ON_TOTAL = "v1.8", "The cap on mid resources also applies to the unallocated share."
    MID_STATIC_MODE = "v1.8", "Mid resources can be a fixed share of the node."

    # koord-manager: other node resources
    NODE_SIDECAR_REQUESTS = "v1.8", "Sidecars and pod-level resources count in the requests that a node's pods hold."
    BATCH_CAP = "v1.7", "Batch resources can be capped at a share of the node's capacity."
    HOST_APPS_BY_PRIORITY = "v1.6", "Only host applications of prod or mid priority reduce batch resources."
    GPU_VENDORS = "v1.7", "Only NVIDIA cards count as koordinator.sh/gpu, and other vendors' resources are managed."
    GPU_SHARED_GATE = "v1.6", "Nodes can offer koordinator.sh/gpu.shared, at 100 for each healthy card."
    GPU_SHARED_BY_DEFAULT = (
        "v1.6",
        "Nodes offer koordinator.sh/gpu.shared by default.",
        "v1.7",
        "Nodes offer koordinator.sh/gpu.shared only if a feature gate turns it on.",
    )
    GPU_RESET_WHEN_UNHEALTHY = "v1.6", "A node with no healthy GPU loses its GPU resources."
    RDMA_RESOURCE = "v1.6", "Nodes offer koordinator.sh/rdma."
    AMPLIFICATION_CONFIG = "v1.6", "Amplification ratios can be set in resource-amplification-config."
    AMPLIFIES_SAVED_ALLOCATABLE = "v1.6", "The Node webhook amplifies the raw allocatable that it saved earlier."
    DEFAULT_NORMALIZATION_RATIO = "v1.6", "CPU normalization can have a default ratio for unlisted CPU models."

    # koord-manager: validity of policies
    ZERO_RECLAIM_THRESHOLD = "v1.7", "A reclaim threshold may be 0."
    RECLAIM_THRESHOLD_ABOVE_100 = "v1.7", "The ConfigMap webhook accepts a reclaim threshold above 100."
    MID_THRESHOLD_RANGE = "v1.6", "A mid threshold must be between 0 and 100."

    # koord-manager: the pod webhooks
    GPU_REQUEST_REWRITE = "v1.6", "The pod webhook rewrites requests for GPUs."
    QOS_REFUSALS_LOST = (
        "v1.6",
        "The pod webhook checks a pod's QoS class, but never refuses it.",
        "v1.8",
        "The pod webhook refuses pods with an invalid QoS class again.",
    )
    GPU_REQUESTS_ALWAYS_VALIDATED = (
        "v1.6",
        "The pod webhook validates GPU requests without a feature gate.",
        "v1.7",
        "The pod webhook no longer validates GPU requests by default.",
    )
    GPU_VALIDATION_GATE = "v1.7", "A feature gate decides whether the pod webhook validates GPU requests."
    QUOTA_ADMISSION = "v1.6", "The pod webhook can refuse to create a pod that would take its quota past its limit."
    ADMISSION_TRANSFORMS_POD = "v1.8", "The pod webhook's quota check can apply a pod's replace-resources annotation."

    # koord-manager: the quota webhook
    MIN_KEYS_WITHIN_PARENT = "v1.6", "A quota may have a min only for the resources for which its parent has one."
    MAX_KEYS_GATE = "v1.6", "A feature gate lets a child limit only some of the resources that its parent limits."
    COMPLETES_SHARED_WEIGHT = "v1.6", "A new quota's shared weight is made to name the same resources as its max."
    STRICT_MAX = "v1.7", "An annotation can forbid lowering a quota's max below what the quota uses."

    # koord-scheduler: quotas
    COUNTS_ONLY_MAX_KEYS = "v1.6", "A quota counts and limits only the resources that its own max names."
    CHECKS_EVERY_RESOURCE = "v1.6", "A quota that is over its limit on any resource admits no more pods."
    IGNORES_TERMINATING_PODS = "v1.6", "Feature gates can make a quota stop counting pods that are being deleted."
    PARENT_CHECK_IN_EVERY_TREE = "v1.7", "enableCheckParentQuota also works for quotas outside the default tree."
    OPTIONAL_MIN_SCALING = "v1.7", "The scaling of mins can be switched off."
    SPARES_DEFAULT_QUOTA = "v1.7", "By default, pods of the default quota do not preempt each other to fit their quota."
    REFRESHES_RUNTIME = "v1.7", "The scheduler keeps each quota's runtime annotation up to date."
    POD_LEVEL_REQUESTS = "v1.8", "A pod's pod-level requests count against its quota and when it is placed."
    REPLACES_RESOURCES = "v1.8", "The scheduler can apply a pod's replace-resources annotation."

    # koord-scheduler: placing pods
    PRIORITY_TRANSFORMERS = "v1.6", "Feature gates can give pods a default priority and preemption policy."
    MORE_GPU_REQUESTS = "v1.6", "The scheduler assigns cards for koordinator.sh/gpu.shared and amd.com/gpu."
    GPU_TOPOLOGY = "v1.6", "The scheduler can keep a pod's GPU cards within one partition or topology scope."
    RESERVATION_RULES = "v1.6", "Reservations can have taints, and pods can ignore them or ask for an exact match."
    NPU_REQUESTS = "v1.7", "The scheduler assigns Huawei NPU cards."
    JOB_PREEMPTION = "v1.7", "The chart turns on job preemption, in place of Kubernetes' default preemption."
    SCHEDULER_NAME_LABEL = "v1.7", "A label on a pod can choose its scheduler."
    UNSHARED_GPU_MODELS = "v1.8", "The chart forbids sharing Huawei Ascend-310P3-300I-DUO cards."
    NETWORK_TOPOLOGY_SCORE = "v1.8", "The chart lets Coscheduling score nodes by their place in the network."
    LOAD_FILTER_ESTIMATES = "v1.6", "The load filter adds the estimated usage of pods that are not yet measured."
    LARGEST_REMAINDER = MAIN, "Quotas' shares are rounded by largest remainder."

    def __init__(self, since: str, description: str, until: str = "", ending: str = "") -> None:
        self.since, self.description, self.until, self.ending = since, description, until, ending


SCHEDULER_CAPABILITIES = frozenset(dropwhile(lambda row: row is not Capability.COUNTS_ONLY_MAX_KEYS, Capability))


class Release(Struct, frozen=True):
    """The release of one of Koordinator's programs. Get one from `release_of`."""

    version: str
    capabilities: frozenset[Capability]
    computed_as: str
    """One of `KNOWN_RELEASES`, or ``main``: the release whose behaviour koordui reproduces for this version."""
    is_known: bool

    def has(self, capability: Capability) -> bool:
        return capability in self.capabilities

    @property
    def approximation(self) -> str:
        """A sentence that says why koordui's results for this release are approximate. Empty if they are exact."""
        if self.is_known:
            return ""
        if self.newer:
            basis = f"is older than any release that koordui knows. koordui treats it as {self.computed_as}"
        else:
            basis = (
                "is newer than any release that koordui knows. koordui treats it as Koordinator's main branch was "
                f"shortly after {KNOWN_RELEASES[-1]}"
            )
        return f"Koordinator {self.version} {basis}, so its numbers, checks and previews are only approximate."

    def ignores(self, subject: str, capability: Capability) -> str:
        """A sentence for something that this release does not read yet."""
        return f"Koordinator {self.version} ignores {subject}, which was introduced in {capability.since}."

    @property
    def newer(self) -> tuple[str, ...]:
        """The known releases that this one can be upgraded to."""
        return tuple(known for known in KNOWN_RELEASES if _number(known) > _number(self.version))


def is_version(text: str) -> bool:
    return bool(re.fullmatch(r"main|v[0-9]{1,3}\.[0-9]{1,3}(\.[0-9]{1,3})?", text))


@lru_cache(maxsize=64)
def release_of(version: str) -> Release:
    """A version older than the known ones counts as the oldest of them, and a newer one as ``main``."""
    known = {_number(name): name for name in (*KNOWN_RELEASES, MAIN)}
    number = min(max(_number(version), min(known)), max(known))
    capabilities = frozenset(
        capability
        for capability in Capability
        if _number(capability.since) <= number and not (capability.until and _number(capability.until) <= number)
    )
    is_known = version == MAIN or known.get(_number(version)) in KNOWN_RELEASES
    return Release(version, capabilities, known[number], is_known)


NEWEST_RELEASE = release_of(KNOWN_RELEASES[-1])
