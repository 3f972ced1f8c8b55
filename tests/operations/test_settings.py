"""A setting either works, or ends the command with a message that does not quote it."""

import random
import runpy
import string
from urllib.parse import quote

import pytest
from django.conf import settings
from kombu import Connection
from redis.connection import parse_url

from koordui import connections


def test_a_password_is_read_whole_or_refused_with_how_to_escape_it(tmp_path):
    def from_database(written):
        config = connections.database(f"postgres://me:{written}@db:5432/koordui?sslmode=require", tmp_path)
        assert (config["HOST"], config["NAME"], config["OPTIONS"]) == ("db", "koordui", {"sslmode": "require"})
        return {config["PASSWORD"]}

    def from_redis(written):
        found = connections.redis_settings(f"redis://:{written}@[::1]:6380/2")
        cache, broker = parse_url(found.cache["LOCATION"]), Connection(found.broker_url)
        assert (cache["host"], cache["db"], broker.hostname, broker.port) == ("::1", 2, "::1", 6380)
        return {cache["password"], broker.password}

    generator, refusals = random.Random(1), set()
    alphabet = string.punctuation.replace("%", "") + "/#?@" * 3 + "ab12 é"
    for _ in range(500):
        password = "".join(generator.choices(alphabet, k=generator.randint(1, 8)))
        for read in from_database, from_redis:
            assert read(quote(password, safe="")) == {password}
            try:
                assert read(password) == {password}
            except SystemExit as refusal:
                assert "@" in password or password[0].isdigit()
                refusals.add(refusal.code)
    assert len(refusals) == 2 and all("/ as %2F" in message for message in refusals)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgres://me@server:pw@db/koordui", {"USER": "me@server", "PASSWORD": "pw", "HOST": "db"}),
        ("postgresql://db:5432/koordui?user=me@server", {"HOST": "db", "OPTIONS": {"user": "me@server"}}),
        ("postgres://me:pw@/koordui?host=/cloudsql/a:b", {"HOST": "", "OPTIONS": {"host": "/cloudsql/a:b"}}),
        ("postgres:///koordui", {"HOST": "", "NAME": "koordui"}),
        ("postgres://%2Frun%2Fpostgresql/koordui", {"HOST": "/run/postgresql"}),
        ("postgres://me@one,two:5432/koordui", {"HOST": "one,two", "PORT": 5432}),
        ("postgres://me:100%@[::1]/koordui\n", {"HOST": "::1", "PASSWORD": "100%", "NAME": "koordui"}),
    ],
)
def test_unusual_database_urls_work(url, expected, tmp_path):
    config = connections.database(url, tmp_path)
    assert {name: config[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("DATABASE_URL", "postgres://me:s3cret@x/y@127.0.0.1/koordui", "/ as %2F"),
        ("DATABASE_URL", "postgres://me:s3cret@127.0.0.1:99999/koordui", "not a valid URL"),
        ("DATABASE_URL", "postgres://me:s3cret@127.0.0.1", "names no database"),
        ("DATABASE_URL", "mysql://me:s3cret@127.0.0.1/koordui", "postgres://USER"),
        ("DATABASE_URL", "sqlite:////s3cret/missing/file", "Cannot create the SQLite database"),
        ("DATABASE_URL_FILE", "s3cret", "No such file"),
        ("REDIS_URL", "s3cret", "redis://USER"),
        ("REDIS_URL", "redis://:s3cret@127.0.0.1/name", "not a database's number"),
        ("REDIS_URL", "redis://:s3cret@127.0.0.1?colour=red", "unknown option"),
        ("REDIS_URL", "redis://:s3cret@127.0.0.1?ssl_cert_reqs=required", "must begin with rediss://"),
        ("REDIS_URL", "rediss://:s3cret@127.0.0.1?ssl_cert_reqs=maybe", "wrong value"),
        ("REDIS_URL", "rediss://:s3cret@127.0.0.1?ssl_ca_certs=/missing", "Cannot read PEM certificates"),
        ("REDIS_URL", "sentinel://:s3cret@127.0.0.1/0", "master_name=NAME"),
        ("REDIS_URL", "sentinel://:s3cret@127.0.0.1;sentinel://:s3cret@127.0.0.2", "HOST:PORT,HOST:PORT"),
        ("KOORDUI_URL", "https://[s3cret", "http or https address"),
        ("KOORDUI_OIDC_ISSUER", "s3cret", "http or https address"),
        ("KOORDUI_TICK_SECONDS", "nan", "must be a number"),
        ("KOORDUI_TRUSTED_PROXIES", "s3cret", "must be a whole number"),
        ("KOORDUI_LOG_LEVEL", "s3cret", "DEBUG"),
        ("KOORDUI_LOG_FORMAT", "s3cret", "text, json"),
    ],
)
def test_a_malformed_setting_is_named_but_not_quoted(name, value, remedy, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"KOORDUI_DATA_DIR": str(tmp_path), name: value})
    with pytest.raises(SystemExit) as refusal:
        runpy.run_path(settings.PACKAGE_DIR / "settings.py")
    message = refusal.value.code
    assert name in message and remedy in message and "s3cret" not in message


@pytest.mark.parametrize("command", [["migrate"], ["run", "web"], ["run", "beat"]], ids=" ".join)
def test_a_command_ends_with_that_message_alone(command, finished, tmp_path):
    given = {"DATABASE_URL": "s3cret", "REDIS_URL": f"unix://{tmp_path}/none", "KOORDUI_SECRET_KEY": "key"}
    [line] = finished(*command, "--data-dir", tmp_path, status=1, **given).splitlines()
    assert line.startswith("koordui: DATABASE_URL does not begin")
