"""``koordui token``: prints a new API token."""

import argparse

from koordui.cli import database

add_arguments = database.add_user_arguments


def run(args: argparse.Namespace) -> None:
    with database.opened(args.data_dir):
        from koordui.accounts import tokens

        text = tokens.issue(database.find_user(args.user), "command line")
    print(text)
