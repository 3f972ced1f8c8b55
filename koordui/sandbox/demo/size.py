"""The parameters of a generated cluster. Equal parameters give the same cluster."""

from typing import Literal

from msgspec import Struct

from koordui.sandbox.demo.teams import FIXED_QUOTAS


class Size(Struct):
    nodes: int = 40
    pods: int = 0
    """It includes pending pods. 0 means 15 per node."""
    quotas: int = 0
    """It includes the built-in quotas. 0 means one for every four nodes, and at least those of the fixed teams."""
    seed: int = 1
    shape: Literal["deep", "flat"] = "deep"
    """Whether the quotas other than those of the fixed teams form trees, or are all children of the root."""
    written_back: bool = False
    """Whether quotas carry the scheduler's annotations. No scheduler runs here, so an edit leaves them stale."""
    enforced: bool = False
    """Whether pending GPU pods have the gate for budgets, and one waits for a budget. koordui must enforce budgets."""

    def __post_init__(self) -> None:
        self.pods = self.pods or 15 * self.nodes
        self.quotas = self.quotas or max(FIXED_QUOTAS, self.nodes // 4)
        for name, low, high in (
            ("nodes", 10, 5000),
            ("pods", 8 * self.nodes, 100 * self.nodes),
            ("quotas", FIXED_QUOTAS, 10_000),
        ):
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"The number of {name} must be from {low} to {high}, not {getattr(self, name)}.")
