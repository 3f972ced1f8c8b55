"""``koordui doctor``: checks the installation, and says how to fix each problem. It changes nothing."""

import argparse
import tempfile
from pathlib import Path

from koordui.cli import data_dir, database, up

_LEVELS = ("read-only", "editing", "control")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    up.add_cluster_arguments(parser)
    parser.add_argument(
        "--access",
        choices=_LEVELS,
        default=_LEVELS[0],
        help="the access that koordui must have (default: %(default)s, or control for a cluster in control mode)",
    )
    data_dir.add_folder_argument(parser)


def run(args: argparse.Namespace) -> int:
    if (args.data_dir / data_dir.DEMO_SIZE).exists():
        data_dir.unset(*data_dir.IGNORED_BY_DEMO)
        args.kubeconfig = args.kubeconfig or args.data_dir / data_dir.DEMO_CLUSTER / "kubeconfig"
    up.choose_clusters(args)
    failures = 0
    # Starting Django creates files in the data folder, so use a temporary one if koordui has not run yet.
    used = database.exists_in(args.data_dir)
    with tempfile.TemporaryDirectory() as scratch, database.started(args.data_dir if used else Path(scratch)):
        from koordui.operating import doctor

        for heading, results in doctor.examine(args.access, args.data_dir if used else None):
            print(heading, flush=True)
            for result in results:
                failures += result.status == doctor.FAIL
                print(
                    f"  {result.status:4}  {result.subject}: {result.text}".replace("\n", "\n" + 10 * " "), flush=True
                )
    print(f"\n{failures} of the checks failed." if failures else "\nNo check failed.")
    return int(failures > 0)
