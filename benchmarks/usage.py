"""The size that usage history reaches: ``python -m benchmarks.usage``."""

import random

from benchmarks import report
from koordui.usage import running_totals

QUOTAS = 5000


def main() -> None:
    chance, oldest = random.Random(1), running_totals.TIERS[running_totals.DAY]
    # Each tier holds its own span, less the samples that a coarser one keeps anyway.
    samples = len({minute for step, kept in running_totals.TIERS.items() for minute in range(0, kept + 1, step)})
    for resources in ("cpu", "memory"), ("cpu", "memory", "nvidia.com/gpu", "kubernetes.io/batch-cpu"):
        shards: dict[int, dict[str, running_totals.Levels]] = {}
        for number in range(QUOTAS):
            name = f"team-{chance.getrandbits(32):x}"
            values = {resource: [chance.uniform(0, 500) for _ in range(4)] for resource in resources}
            path = f"/department-{number % 7}/group-{number % 400}/{name}/"
            shards.setdefault(running_totals.shard_of(name), {})[name] = running_totals.Levels(path, values)
        size = sum(
            len(running_totals.compress(running_totals.advance({}, levels, oldest, oldest)))
            for levels in shards.values()
        )
        report.line(f"{QUOTAS:,} quotas of {len(resources)} resources, {samples} samples", size * samples / 1e6, "MB")


if __name__ == "__main__":
    main()
