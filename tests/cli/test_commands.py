import argparse
import subprocess
import sys

import pytest
from django.conf import settings

from koordui.cli import COMMANDS, main
from koordui.cli.address import parse_address
from koordui.cli.supervisor import MAX_BACKOFF, SupervisedServer
from koordui.sandbox.processes import Program


def test_with_no_command_it_lists_them(capsys):
    with pytest.raises(SystemExit):
        main([])
    assert set(COMMANDS) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("command", ["up", "demo"])
def test_django_is_not_loaded_before_the_command_has_set_the_environment(command):
    script = f"import sys, koordui.cli.{command}; sys.exit('django' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_preloading_starts_no_thread_and_leaves_no_file_or_connection_open(tmp_path):
    script = (
        "import psutil; from koordui.cli.preload import preload; process = psutil.Process()\n"
        "files = process.num_fds(); preload(); print(process.num_threads(), process.num_fds() - files)"
    )
    environment = settings.ENVIRONMENT | {"DATABASE_URL": "", "KOORDUI_DATA_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).split() == [b"1", b"0"]


@pytest.mark.parametrize(
    ("text", "local", "hosts"),
    [
        ("0.0.0.0:80", "127.0.0.1:80", "*"),
        ("*:80", "127.0.0.1:80", "*"),
        ("[::]:80", "[::1]:80", "*"),
        ("console.lan:80", "console.lan:80", "console.lan"),
    ],
)
def test_the_address_decides_the_url_and_the_allowed_hosts(text, local, hosts):
    address = parse_address(text)
    assert (address.local, address.allowed_hosts) == (local, hosts)


@pytest.mark.parametrize("text", ["8000", ":8000", "localhost", "localhost:99999", "http://localhost:80", "::1:80"])
def test_a_malformed_address_is_answered_with_an_example(text):
    with pytest.raises(argparse.ArgumentTypeError, match="HOST:PORT, such as"):
        parse_address(text)


def test_a_process_that_keeps_dying_is_restarted_ever_later():
    kept, now, delays = SupervisedServer(Program("doomed", ["false"])), 1000, []
    kept.server.launch()
    for _ in range(8):
        kept.server.child.process.wait()
        kept.restart_if_dead(now)
        delays.append(kept.due - now)
        kept.restart_if_dead(kept.due - 0.1)
        assert kept.server.child is None
        kept.restart_if_dead(now := kept.due)
    kept.server.stop()
    assert delays == [0.5, 1, 2, 4, 8, 16, MAX_BACKOFF, MAX_BACKOFF]


def test_a_token_for_a_folder_with_no_database_creates_nothing(koordui, tmp_path):
    failed = koordui("token", "admin", "--data-dir", tmp_path / "typo")
    assert failed.end() == 1
    assert "no koordui database" in failed.output
    assert not (tmp_path / "typo").exists()


def test_a_demo_of_an_impossible_size_is_refused(koordui, tmp_path):
    failed = koordui("demo", "--data-dir", tmp_path, "--nodes", 3)
    assert failed.end() == 1
    assert "nodes must be from 10 to 5000" in failed.output
