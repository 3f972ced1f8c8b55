"""``koordui run``: runs one of koordui's processes, under a container runtime or a service manager."""

import argparse
import importlib
import os
import subprocess
import sys

from koordui import environment, liveness
from koordui.cli import CommandError, data_dir
from koordui.cli.address import add_listen_argument
from koordui.cli.supervisor import commands

_SHARED = ("DATABASE_URL", "REDIS_URL", "KOORDUI_SECRET_KEY")
_COLLECT = "import django; django.setup(); from koordui import bootstrap; bootstrap.collect_static()"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("process", choices=list(commands("")))
    add_listen_argument(parser)
    data_dir.add_folder_argument(parser)


def run(args: argparse.Namespace) -> None:
    if missing := [name for name in _SHARED if not environment.text(name)]:
        raise CommandError(
            f"Set {' and '.join(missing)}. Every process needs the same values. Or use `koordui up` to run them all."
        )
    data_dir.use(args.data_dir)
    os.environ[liveness.VARIABLE] = str(liveness.file_of(args.data_dir, args.process))
    defaults = {"KOORDUI_LOG_FORMAT": "json", "KOORDUI_LOG_LEVEL": "INFO"}
    if not environment.text("KOORDUI_URL"):
        defaults["KOORDUI_ALLOWED_HOSTS"] = args.listen.allowed_hosts
    os.environ.update({name: environment.text(name, default) for name, default in defaults.items()})
    # A malformed setting ends the command here, with one message.
    importlib.import_module("koordui.settings")
    # Replicas share no disk, so each collects its own static files.
    if args.process == "web" and subprocess.run([sys.executable, "-c", _COLLECT]).returncode:
        raise CommandError(f"Cannot collect the static files in {args.data_dir}. Check that it is writable.")
    command = commands(str(args.listen))[args.process]
    os.execv(command[0], command)
