"""``koordui token``: a new API token, for scripts."""

import argparse

from koordui.cli.users import add_user_arguments, find_user

add_arguments = add_user_arguments


def run(args: argparse.Namespace) -> int:
    user = find_user(args)
    from koordui.accounts import tokens  # Models load only once Django has started.

    print(tokens.issue(user, "command line"))
    return 0
