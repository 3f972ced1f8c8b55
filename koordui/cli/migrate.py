"""``koordui migrate``: prepares the database for `koordui run`. Several may run at once."""

import argparse

from koordui.cli import data_dir, database

add_arguments = data_dir.add_folder_argument


def run(args: argparse.Namespace) -> None:
    with database.started(args.data_dir):
        from koordui import bootstrap

        generated = bootstrap.prepare_database()
    print("The database is up to date.")
    if generated:
        # This output usually goes to a log, so the generated password is not printed.
        print("The user admin was created. Give it a password with: koordui password admin")
