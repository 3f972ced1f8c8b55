"""Times koordui against a generated cluster on a real API server, with that server's own lists as the baseline."""

import argparse
import time
from pathlib import Path

from benchmarks import (
    browser,
    budgets,
    cluster,
    command,
    console,
    footprint,
    policies,
    quotas,
    reads,
    report,
    right_sizing,
    starts,
    what_if,
)
from benchmarks.run import BenchmarkRun
from koordui.sandbox.demo.size import Size

PARTS = {
    "lists": reads.lists,
    "pages": browser.pages,
    "quota-previews": quotas.previews,
    "policy-previews": policies.previews,
    "answers": starts.answers,
    "pending": starts.pending,
    "explanations": starts.explanations,
    "what-if": what_if.scenarios,
    "releases": budgets.releases,
    "outside-edits": quotas.outside_edits,
    "writes": quotas.writes,
    "imports": quotas.imports,
    "readers": reads.readers,
    "after-a-pod": reads.after_a_pod,
    "churn": reads.churn,
    "first-visit": browser.first_visit,
    "background": footprint.background,
    "memory": footprint.memory,
    "evaluate": command.evaluate,
    "right-sizing": right_sizing.pages,
    "control": policies.control,
}
METRICS_REFRESH_SECONDS = 300
"""Nodes degrade when their metrics are 15 minutes old, and then need far less arithmetic."""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench ARGS=...", description=__doc__)
    sizes = "; ".join(f"{name}: {n:,} nodes, {p:,} pods, {q:,} quotas" for name, (n, p, q) in cluster.SIZES.items())
    parser.add_argument("--size", choices=cluster.SIZES, default="M", help=f"{sizes} (default: M)")
    parser.add_argument(
        "--shape", choices=["deep", "flat"], default="deep", help="the shape of the quota tree (default: deep)"
    )
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--seed", type=int, default=1, help="another seed gives another cluster")
    parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument(
        "--clusters",
        type=Path,
        default=cluster.FOLDER,
        metavar="DIR",
        help="where filled clusters are kept for later runs (default: %(default)s)",
    )
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    size = Size(*cluster.SIZES[args.size], args.seed, args.shape, written_back=True)
    with (
        cluster.running(args.clusters / f"{args.size}-{args.shape}-{args.seed}", size) as filled,
        console.prepared(filled, args.database) as koordui,
    ):
        print(f"{size.nodes:,} nodes, {size.pods:,} pods and {size.quotas:,} quotas, {args.shape}, on {args.database}")
        run, refreshed = BenchmarkRun(args.size, filled, koordui), 0.0
        for part in footprint.start, *(part for name, part in PARTS.items() if name in args.only):
            if time.time() - refreshed > METRICS_REFRESH_SECONDS:
                filled.refresh_metrics()
                refreshed = time.time()
            if part is not footprint.start:
                koordui.wait_until_idle()
            report.heading(part.__doc__ or "")
            part(run)


if __name__ == "__main__":
    main()
