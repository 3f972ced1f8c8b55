"""Each way to send, against a server on loopback."""

import json
import logging
import socket
import subprocess
import sys
from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.cluster import transport
from koordui.core.problems import Invalid
from koordui.notifications.channels import DeliveryError, Notice, chat, hosts, mail, webhook
from koordui.notifications.credentials import Credentials
from koordui.notifications.notices import one_line
from tests.cluster.servers import LOGIN_IN_URL, HttpProxy, LoopbackServer
from tests.notifications.scene import HOOK, SECRET
from tests.notifications.servers import HttpServer, serving
from tests.settings import ENVIRONMENT

MARKUP = "<!channel> <at>all</at> @all *bold* [here](https://example.org) &lt; {{DATE(x)}}"
PAGE = "https://console.example.com/changes/?a=1&b=2"


def notice(title="A title", line="A line"):
    return Notice("msg_1", "change.failed", datetime(2027, 1, 1, tzinfo=UTC), "test", "7", title, [line], PAGE)


def test_the_signature_is_that_of_the_standard_webhooks_example():
    key, body = b64decode(SECRET.removeprefix("whsec_")), b'{"test": 2432232314}'
    signature = webhook.signature(key, "msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, body)
    assert signature == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


def test_a_webhook_is_signed_json(tls):
    with serving(HttpServer(tls)) as server:
        webhook.send(Credentials(server.url + HOOK, SECRET), notice())
    [request] = server.received
    data = {"cluster": "test", "subject": "7", "title": "A title", "text": "A line", "url": PAGE}
    assert request.path == HOOK
    assert request.json == {"type": "change.failed", "timestamp": "2027-01-01T00:00:00Z", "data": data}
    signed = request.headers["webhook-id"], request.headers["webhook-timestamp"], request.body
    assert request.headers["webhook-signature"] == webhook.signature(b64decode(SECRET[6:]), *signed)


def test_a_webhook_checks_the_certificate(tls, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with serving(HttpServer(tls)) as server, pytest.raises(DeliveryError, match="certificate is not trusted"):
        webhook.send(Credentials(server.url, SECRET), notice())
    assert not server.received


@pytest.mark.parametrize(("status", "error"), [(307, "follows no redirects"), (500, "returned 500")])
def test_a_webhook_takes_only_success(http, status, error):
    http.status = status
    with pytest.raises(DeliveryError, match=error):
        webhook.send(Credentials(http.url, SECRET), notice())
    assert len(http.received) == 1


def test_a_silent_server_times_out(http, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT", 0.05)
    http.may_answer.clear()
    with pytest.raises(DeliveryError, match="did not answer"):
        webhook.send(Credentials(http.url, SECRET), notice())


@pytest.mark.parametrize("address", ["169.254.1.1", "fe80::1%eth0", "::ffff:169.254.1.1", "224.0.0.1", "0.0.0.0"])
def test_link_local_addresses_are_refused_before_any_socket_is_made(address, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("A socket was made."))
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (ip, 1)) for ip in ("127.0.0.1", address)]
    )
    with pytest.raises(Invalid, match="link-local"):
        webhook.parse(Credentials(f"http://{f'[{address}]' if ':' in address else address}/", SECRET))
    for send in (
        lambda: webhook.send(Credentials("http://name.invalid/", SECRET), notice()),
        lambda: chat.send("teams", Credentials("workflows://name.invalid/a/b"), [notice()]),
        lambda: mail.send(Credentials("smtp://name.invalid"), "a@example.com", "b@example.com", [notice()], ""),
    ):
        with pytest.raises(DeliveryError, match="link-local"):
            send()


def test_private_networks_are_allowed():
    assert not any(map(hosts.is_refused, ["10.0.0.1", "127.0.0.1", "fd00::1", "example.com"]))


@pytest.fixture
def chats(tls, monkeypatch):
    """A server, and for each service the credentials that lead to it."""
    with serving(HttpServer(tls)) as server:
        monkeypatch.setattr("apprise.plugins.slack.NotifySlack.webhook_url", server.url)
        monkeypatch.setattr("apprise.plugins.dingtalk.NotifyDingTalk.notify_url", server.url + "/{token}")
        monkeypatch.setattr("apprise.plugins.feishu.NotifyFeishu.notify_url", server.url + "/{token}")
        workflow = "powerautomate/automations/direct/workflows/abc/triggers/manual/paths/invoke"
        yield (
            server,
            {
                "slack": Credentials("slack://T1/B1/hush1"),
                "teams": Credentials(f"{server.url}/{workflow}?api-version=1&sp=%2Frun&sv=1.0&sig=hush1"),
                "dingtalk": Credentials("dingtalk://hush1", "SEChush2"),
                "feishu": Credentials("feishu://hush1"),
            },
        )


TEXTS = {
    "slack": lambda sent: sent["attachments"][0]["title"] + sent["attachments"][0]["text"],
    "teams": lambda sent: "".join(block["text"] for block in sent["attachments"][0]["content"]["body"]),
    "dingtalk": lambda sent: sent["text"]["content"],
    "feishu": lambda sent: sent["content"]["text"],
}
LINKS = {"slack": PAGE.replace("&", "&amp;"), "teams": f"[Open in koordui]({PAGE})"}


@pytest.mark.parametrize("kind", TEXTS)
def test_chat_gets_text_with_one_link_and_no_markup(chats, kind):
    server, credentials = chats
    server.reply = b"ok" if kind == "slack" else b'{"errcode": 0, "code": 0}'
    chat.send(kind, credentials[kind], [notice(MARKUP, MARKUP)])
    [request] = server.received
    text, link = TEXTS[kind](request.json), LINKS.get(kind, PAGE)
    assert "hush1" in request.path and ("sign=" in request.path) == (kind == "dingtalk")
    assert text.startswith("koordui: ‹!channel›") and text.endswith(link)
    assert not set(text.removesuffix(link)) & set("<>@*[]&{") and "://" not in text.removesuffix(link)
    assert b"apprise" not in request.body.lower() and b"mention" not in request.body


@pytest.fixture
def proxy(chats, monkeypatch):
    """It leads only to the server of `chats`. This process cannot look up that server's name, localhost."""
    real = socket.getaddrinfo

    def getaddrinfo(host, *args, **options):
        if host == "localhost":
            raise socket.gaierror
        return real(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(transport, "_is_direct", lambda *_: False)
    monkeypatch.setenv("no_proxy", "other.invalid")
    with LoopbackServer(HttpProxy, upstream=chats[0].server_port) as server:
        for name in ("HTTPS_PROXY", "https_proxy"):
            monkeypatch.setenv(name, f"http://{LOGIN_IN_URL}@127.0.0.1:{server.port}")
        yield server


def test_webhooks_and_teams_go_through_a_proxy_that_alone_knows_the_host(chats, proxy):
    server, _ = chats
    webhook.send(Credentials(f"https://localhost:{server.server_port}{HOOK}", SECRET), notice())
    chat.send("teams", Credentials(f"workflows://localhost:{server.server_port}/a/b"), [notice()])
    assert proxy.seen == ["localhost"] * 2 and server.received[0].path == HOOK
    assert [request.headers["Proxy-Authorization"] for request in server.received] == [None] * 2


@pytest.mark.parametrize("scheme", ["http", "socks5", "ftp"])
def test_a_proxy_that_fails_is_named_without_its_password(chats, proxy, scheme, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:hush@127.0.0.1:{proxy.port}")
    with pytest.raises(DeliveryError, match="HTTPS_PROXY") as raised:
        webhook.send(Credentials(chats[0].url + HOOK, SECRET), notice())
    assert "hush" not in str(raised.value) and not chats[0].received


def test_a_long_digest_is_cut_to_what_chat_takes(chats):
    server, credentials = chats
    chat.send("teams", credentials["teams"], [notice(line="长" * 400)] * 200)
    [request] = server.received
    assert len(request.body) < 20_000 and "And 196 more" in json.dumps(request.json)


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("status", [307, 404])
def test_a_refusal_of_chat_logs_nothing_and_quotes_nothing(chats, kind, status, caplog):
    server, credentials = chats
    # urllib3 logs the URL when a header is malformed.
    server.status, server.reply, server.extra_header = status, b"hush1 is unknown", b"malformed header\r\n"
    with caplog.at_level(logging.DEBUG), pytest.raises(DeliveryError) as raised:
        chat.send(kind, credentials[kind], [notice()])
    assert str(raised.value).endswith(f" refused the message, with code {status}.")
    assert "hush" not in caplog.text and len(server.received) == 1


@pytest.mark.parametrize(
    ("kind", "url", "expected"),
    [
        ("slack", "https://hooks.slack.com/services/T1/B1/x1", {"token_a": "T1", "token_b": "B1", "token_c": "x1"}),
        ("dingtalk", "https://oapi.dingtalk.com/robot/send?access_token=a1", {"token": "a1"}),
        ("feishu", "https://open.feishu.cn/open-apis/bot/v2/hook/a-1", {"token": "a-1"}),
        (
            "teams",
            "https://a.example.com:443/workflows/w/triggers/manual/paths/invoke?sig=s&template=file&api-version=1",
            {"host": "a.example.com", "port": 443, "workflow": "w", "signature": "s", "version": "1"},
        ),
    ],
)
def test_only_the_tokens_are_taken_from_the_url_that_a_service_shows(kind, url, expected):
    assert chat.parse(kind, Credentials(url)) == expected


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("url", ["syslog://", "json://localhost", "slack://a/b/c?template=file", "dingtalk://a/123"])
def test_other_plug_ins_and_options_of_apprise_are_refused(kind, url):
    with pytest.raises(Invalid):
        chat.parse(kind, Credentials(url))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(["", "http://", "smtps://", "workflows://"]), st.text("a1.:/@[]%?#é\n "), st.text(max_size=5))
def test_any_text_is_a_url_or_a_clear_error(scheme, rest, secret):
    for parse in (webhook.parse, mail.parse, lambda credentials: chat.parse("teams", credentials)):
        with suppress(Invalid):
            parse(Credentials(scheme + rest, secret))
            assert scheme and "\n" not in rest


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text())
def test_any_text_becomes_one_printable_line(text):
    assert one_line(text).isprintable()


def test_e_mail_uses_starttls_and_the_password_and_keeps_text_out_of_headers(smtp, tls):
    smtp.tls, smtp.login = tls, ("me@example.com", "hush: p@ss/word")
    url, title = f"smtp+tls://me%40example.com@127.0.0.1:{smtp.port}", one_line("é\r\nBcc: x =?utf-8?q?=0A?=")
    mail.send(Credentials(url, smtp.login[1]), "a@example.com", "b@example.com", [notice(title), notice()], "Why")
    [(recipients, message)] = smtp.received
    assert (recipients, message["Bcc"], message.get_content_type()) == (["b@example.com"], None, "text/plain")
    assert message["Subject"].strip() == "koordui: é Bcc: x = ?utf-8?q?=0A?= (and 1 more)"
    assert message.get_content().count(PAGE) == 2
    with pytest.raises(DeliveryError, match=r"^The mail server refused the user name or the password\.$"):
        mail.send(Credentials(url, "wrong"), "a@example.com", "b@example.com", [notice()], "")
    smtp.tls = None
    with pytest.raises(DeliveryError, match="does not offer STARTTLS"):
        mail.send(Credentials(url, "wrong"), "a@example.com", "b@example.com", [notice()], "")


def test_apprise_is_imported_only_to_send():
    script = (
        "import django, sys; django.setup(); import koordui.urls, koordui.notifications.delivery;"
        "assert 'apprise' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, check=True)
