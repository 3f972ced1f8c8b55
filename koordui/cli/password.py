"""``koordui password``: the way back in for someone who has lost theirs."""

import argparse
import secrets

from koordui.cli import database
from koordui.cli.folder import UNSHOWN_PASSWORD

add_arguments = database.add_user_arguments


def run(args: argparse.Namespace) -> int:
    password = secrets.token_urlsafe(15)
    with database.opened(args.data_dir):
        from koordui.accounts.tokens import COMMAND_LINE

        user = database.find_user(args.user)
        user.set_password(password)
        user.save(update_fields=["password"])
        COMMAND_LINE.record("user.password", object=user.username)
    if user.username == "admin":
        (args.data_dir / UNSHOWN_PASSWORD).unlink(missing_ok=True)
    print(password)
    return 0
