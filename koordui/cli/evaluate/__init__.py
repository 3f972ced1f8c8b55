"""``koordui evaluate``: runs the engines on manifests, with no cluster, database or server."""

import argparse
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from koordui.cli.evaluate.evaluation import EvaluationInput, evaluate
from koordui.cli.evaluate.files import read_paths
from koordui.cli.evaluate.json_output import report
from koordui.cli.evaluate.table_output import printable, render
from koordui.core.problems import Invalid, Problem

FINE, REFUSED, UNREADABLE, HARMFUL = range(4)

_ENFORCE_BUDGETS = "enforceBudgets"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 0 if all is well, 1 if the change is refused, 2 if the input cannot be read, "
        "and 3 if the change is valid but has harmful effects."
    )
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="the cluster's present state: a file, a folder, or - for stdin"
    )
    for flag, metavar, text in (
        ("--apply", "FILE", "manifests that replace or create objects; a Job or Deployment gets a quota check"),
        ("--delete", "QUOTA", "a quota to delete, as NAME or NAMESPACE/NAME"),
        ("--drain", "NODE", "cordon a node and evict its pods; a label selector such as pool=gpu picks several"),
        ("--delete-node", "NODE", "drain a node and delete it, which also takes it out of the cluster total"),
        ("--set", "KEY=VALUE", "a scheduler argument, a feature gate, version=v1.8|main, or enforceBudgets=true"),
        ("--explain", "NAME", "show how a quota gets its runtime, or why the pod NAMESPACE/NAME is pending"),
        ("--decorator", "NAME", "also check pending pods with this plug-in; budgets by GPU model are always checked"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    parser.add_argument("--prune", action="store_true", help="delete every quota that is not in an --apply file")
    parser.add_argument(
        "--gitops", action="store_true", help="Argo CD or Flux makes this change, so it may edit what they manage"
    )
    parser.add_argument(
        "--upgrade-to", metavar="VERSION", help="show what would change under a newer release of Koordinator"
    )
    parser.add_argument("--now", metavar="TIME", help="when the state was saved, such as 2027-01-01T12:00:00Z")
    parser.add_argument("-o", "--output", choices=("table", "json"), default="table", help="the default is table")


def run(args: argparse.Namespace) -> int:
    try:
        evaluation = evaluate(_read_input(args))
    except Invalid as error:
        for problem in error.problems:
            print(f"koordui: {printable(problem.message)}", file=sys.stderr)
        if args.output == "json":
            _write(_json({"errors": error.problems, "harms": [], "warnings": []}))
        return UNREADABLE
    _write(_json(report(evaluation)) if args.output == "json" else render(evaluation).encode())
    return REFUSED if evaluation.validation.errors else HARMFUL if evaluation.validation.harms else FINE


def _read_input(args: argparse.Namespace) -> EvaluationInput:
    options, now = dict(map(_option, args.set)), _time(args.now) if args.now else time.time()
    enforce = options.pop(_ENFORCE_BUDGETS, None)
    if enforce not in (None, "true", "false"):
        raise _usage(f"{_ENFORCE_BUDGETS}: Use true or false.")
    if [*args.files, *args.apply].count("-") > 1:
        raise _usage("Standard input can be read only once. Use - in only one place.")
    if args.upgrade_to is not None and (args.apply or args.delete or args.prune):
        raise _usage("--upgrade-to keeps the same objects, so it cannot be used with --apply, --delete or --prune.")
    if args.upgrade_to is not None and (args.drain or args.delete_node):
        raise _usage("--upgrade-to keeps the same objects, so it cannot be used with --drain or --delete-node.")
    present, applied = read_paths(args.files), read_paths(args.apply, typed=True)
    if args.apply and not applied and not args.delete:
        raise _usage(
            "The --apply files have no objects, which kubectl refuses too. Did the command that wrote them fail?"
        )
    return EvaluationInput(
        present=present,
        applied=applied,
        delete=args.delete,
        prune=args.prune,
        gitops=args.gitops,
        options=options,
        now=now,
        explain=args.explain,
        decorators=args.decorator,
        drain=args.drain,
        delete_nodes=args.delete_node,
        upgrade_to=args.upgrade_to,
        enforce_budgets=None if enforce is None else enforce == "true",
    )


def _option(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise _usage(f"--set takes KEY=VALUE, as in --set {text}=true.")
    try:
        return key.strip(), msgspec.json.decode(value) if value.startswith("{") else value.strip()
    except (ValueError, RecursionError):
        raise _usage(f'{key}: Write a resource list as JSON, such as {{"cpu": "8"}}.') from None


def _time(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise _usage(f"--now: {text!r} is not a time. Write one such as 2027-01-01T12:00:00Z.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _usage(message: str) -> Invalid:
    return Invalid([Problem("invalid_option", "", "", message)])


def _json(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n"


def _write(output: bytes) -> None:
    # A reader such as head may close the pipe early. The exit status must still be right.
    with suppress(BrokenPipeError):
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()
