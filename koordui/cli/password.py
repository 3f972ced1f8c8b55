"""``koordui password``: sets a new random password for a user who has lost theirs."""

import argparse

from koordui.cli import database
from koordui.cli.data_dir import UNSHOWN_PASSWORD

add_arguments = database.add_user_arguments


def run(args: argparse.Namespace) -> None:
    with database.opened(args.data_dir):
        from koordui.accounts import tokens, users

        user = database.find_user(args.user)
        password = users.set_password(tokens.COMMAND_LINE, user)
    if user.username == "admin":
        (args.data_dir / UNSHOWN_PASSWORD).unlink(missing_ok=True)
    print(password)
