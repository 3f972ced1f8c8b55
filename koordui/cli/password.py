"""``koordui password``: the way back in for someone who has lost theirs."""

import argparse
import secrets

from koordui.cli.users import add_user_arguments, find_user

add_arguments = add_user_arguments


def run(args: argparse.Namespace) -> int:
    user, password = find_user(args), secrets.token_urlsafe(15)
    user.set_password(password)
    user.save(update_fields=["password"])
    print(password)
    return 0
