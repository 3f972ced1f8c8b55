"""Reads DATABASE_URL and REDIS_URL. No message quotes a URL, since any part of a malformed one may be its password."""

import re
import ssl
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qsl, quote, unquote_to_bytes, urlencode, urlsplit

import dj_database_url
import redis
from redis.connection import parse_url
from redis.sentinel import Sentinel, SentinelConnectionPool

from koordui.environment import private_file, refuse

_REDIS_TIMEOUTS: dict[str, Any] = {"socket_connect_timeout": 2, "socket_timeout": 2}
_DATABASE_FORM = "postgres://USER:PASSWORD@HOST:PORT/DATABASE"
_REDIS_FORM = "redis://USER:PASSWORD@HOST:PORT/NUMBER, or rediss://... for TLS"
_SENTINEL_FORM = "sentinel://USER:PASSWORD@HOST:PORT,HOST:PORT/NUMBER?master_name=NAME, or sentinels://... for TLS"
_HOST = r"(?:\[[^\]/?#@,]+\]|[^\[\]:/?#@,;\s]*)(?::\d*)?"
_OPTION = r"(?:(?:user|host|options|passfile|\w*name|\w*password|ssl\w+)=[^&#@]*@[^&#]*|[^&#@]*)"
_URL = re.compile(
    r"(?P<scheme>\w+)://(?:(?P<user>[^:/?#]*)(?::(?P<password>.*?))?@)??"
    rf"(?P<hosts>{_HOST}(?:,{_HOST})*)(?P<path>(?:/[^?#@]*)?)(?:\?(?P<query>{_OPTION}(?:&{_OPTION})*))?"
)
# Such a password could also be read as a host or a port, followed by a path that has an @.
_AMBIGUOUS_PASSWORD = re.compile(r"\d+/|.*@.*[/?#]")


def _split(name: str, url: str, schemes: tuple[str, ...], form: str) -> SplitResult:
    """The URL's parts, with its user name and password escaped if they were not."""
    expected = f"It must look like {form}."
    if (scheme := url.partition("://")[0].lower()) not in schemes:
        refuse(f"{name} does not begin with a scheme that koordui supports. {expected}")
    malformed = (
        f"{name} is not a valid URL. {expected} In the user name and the password, "
        "write / as %2F, # as %23, ? as %3F, @ as %40 and % as %25."
    )
    if not (match := _URL.fullmatch(url)) or _AMBIGUOUS_PASSWORD.match(match["password"] or ""):
        refuse(malformed)
    given = [part for part in match.group("user", "password") if part is not None]
    credentials = ":".join(quote(unquote_to_bytes(part), safe="") for part in given)
    try:
        _addresses(match["hosts"])
    except ValueError:
        refuse(malformed)
    netloc = f"{credentials}@{match['hosts']}" if given else match["hosts"]
    return SplitResult(scheme, netloc, match["path"], match["query"] or "", "")


def _addresses(hosts: str) -> list[tuple[str, int | None]]:
    """Raises ValueError."""
    return [(parts.hostname or "", parts.port) for parts in (urlsplit(f"//{host}") for host in hosts.split(","))]


def _joined(parts: SplitResult) -> str:
    """`geturl` would drop the two slashes before an empty host."""
    return f"{parts.scheme}://{parts.netloc}{parts.path}?{parts.query}".removesuffix("?")


def database(url: str, default_file: Path) -> dict[str, Any]:
    """An entry for Django's DATABASES."""
    if url and not url.startswith("sqlite://"):
        parts = _split("DATABASE_URL", url.strip(), ("postgres", "postgresql", "pgsql"), _DATABASE_FORM)
        try:
            config = dj_database_url.parse(_joined(parts))
        except ValueError:
            refuse(f"DATABASE_URL can have only one port, after its last host. It must look like {_DATABASE_FORM}.")
        if not config["NAME"] and "service" not in config.get("OPTIONS", {}):
            refuse(f"DATABASE_URL names no database. It must look like {_DATABASE_FORM}.")
        return dict(config)
    try:
        file = Path(dj_database_url.parse(url)["NAME"]) if url else default_file
        private_file(file)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "DATABASE_URL is not a valid URL"
        refuse(f"Cannot create the SQLite database: {cause}. Check DATABASE_URL and the data folder.")
    options = {"transaction_mode": "IMMEDIATE", "timeout": 20, "init_command": "PRAGMA journal_mode=WAL"}
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": file, "OPTIONS": options}


class RedisSettings(NamedTuple):
    """What Django's cache and Celery need to reach the same server in the same way."""

    cache: dict[str, Any]
    broker_url: str
    broker_options: dict[str, Any]
    tls: dict[str, Any]
    """Arguments for redis-py. They are not left in the URL, where Celery would read them differently."""


class _PrimaryPool(SentinelConnectionPool):
    """For Django's cache, which makes its pool from a URL. The Sentinels give the host and the port."""

    @classmethod
    def from_url(cls, url: str, **options: Any) -> Any:
        sentinel = Sentinel(options.pop("sentinels"), sentinel_kwargs=options.pop("sentinel_kwargs"))
        parsed = parse_url(url)  # type: ignore[no-untyped-call]
        from_url = {name: value for name, value in parsed.items() if name not in ("host", "port")}
        return cls(options.pop("master_name"), sentinel, **options | from_url)


def redis_settings(url: str) -> RedisSettings:
    if url.startswith("unix:///"):
        return _direct(url, {})
    form = _SENTINEL_FORM if "sentinel" in url.partition("://")[0].lower() else _REDIS_FORM
    parts = _split("REDIS_URL", url.strip(), ("redis", "rediss", "unix", "sentinel", "sentinels"), form)
    if parts.scheme != "unix" and not re.fullmatch(r"/?[0-9]*", parts.path):
        refuse(f"The path of REDIS_URL is not a database's number. It must look like {form}.")
    options = dict(parse_qsl(parts.query))
    ssl_options = {name: options.pop(name) for name in list(options) if name.startswith("ssl_")}
    try:
        tls = parse_url(f"redis://?{urlencode(ssl_options)}")  # type: ignore[no-untyped-call]
        if parts.scheme in ("rediss", "sentinels"):
            tls = _verified(tls)
        elif tls:
            refuse("REDIS_URL has options that begin with ssl_, so it must begin with rediss:// or sentinels://.")
        if form == _SENTINEL_FORM:
            found = _through_sentinel(parts, options, tls)
        elif "," in parts.netloc:
            refuse(f"REDIS_URL has several hosts, which only Sentinel allows. It must look like {form}.")
        else:
            found = _direct(_joined(parts._replace(query=urlencode(options))), tls)
        # This checks the options, and does not connect.
        arguments = dict(found.cache["OPTIONS"])
        pool_class = arguments.pop("pool_class", redis.ConnectionPool)
        pool_class.from_url(found.cache["LOCATION"], **arguments).make_connection()
    except (TypeError, ValueError, KeyError, redis.RedisError):
        refuse("REDIS_URL has an unknown option after its ?, or an option with a wrong value.")
    return found


def _direct(url: str, tls: dict[str, Any]) -> RedisSettings:
    cache = {"LOCATION": url, "OPTIONS": _REDIS_TIMEOUTS | tls}
    return RedisSettings(cache, url.replace("unix://", "redis+socket://"), _REDIS_TIMEOUTS, tls)


def _through_sentinel(parts: SplitResult, options: dict[str, str], tls: dict[str, Any]) -> RedisSettings:
    credentials, at, hosts = parts.netloc.rpartition("@")
    sentinels = [(host, port or 26379) for host, port in _addresses(hosts)]
    if "master_name" not in options or not all(host for host, _ in sentinels):
        refuse(f"REDIS_URL must name the Sentinels and the master. It must look like {_SENTINEL_FORM}.")
    secure = {"ssl": True, **tls} if tls else {}
    sign_in = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    discovery = {"master_name": options.pop("master_name"), "sentinel_kwargs": _REDIS_TIMEOUTS | secure | sign_in}
    cache = {
        "LOCATION": f"redis://{credentials}{at}{parts.path}?{urlencode(options)}",
        "OPTIONS": _REDIS_TIMEOUTS | secure | discovery | {"pool_class": _PrimaryPool, "sentinels": sentinels},
    }
    broker_url = ";".join(f"sentinel://{credentials}{at}{host}{parts.path}" for host in hosts.split(","))
    # By default, a worker would wait 50 s for a primary that has vanished.
    return RedisSettings(cache, broker_url, _REDIS_TIMEOUTS | discovery | {"health_check_interval": 3}, tls)


def _verified(tls: dict[str, Any]) -> dict[str, Any]:
    """Unless the URL says otherwise, check the certificate and the host name. Celery's default is to check neither."""
    mode = ssl.VerifyMode["CERT_" + tls.get("ssl_cert_reqs", "required").upper().removeprefix("CERT_")]
    if authorities := tls.get("ssl_ca_certs"):
        try:
            ssl.create_default_context(cafile=authorities)
        except OSError as error:
            refuse(f"Cannot read PEM certificates from the file that ssl_ca_certs in REDIS_URL names: {error}.")
    # A private CA may be an intermediate one, or lack the key identifiers that Python 3.13 asks for.
    defaults = {
        "ssl_check_hostname": mode != ssl.CERT_NONE,
        "ssl_include_verify_flags": [ssl.VERIFY_X509_PARTIAL_CHAIN],
        "ssl_exclude_verify_flags": [ssl.VERIFY_X509_STRICT],
    }
    return defaults | tls | {"ssl_cert_reqs": mode}
