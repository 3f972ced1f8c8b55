"""Slack, Teams, DingTalk and Feishu, through Apprise.

Apprise never gets a URL. Its URLs can choose any of its plug-ins, and their options can read local files. So this takes
the tokens out of the URL, and gives only those to the one plug-in. Apprise is imported only to send.
"""

import html
import logging
import pkgutil
import re
from contextvars import ContextVar
from typing import Any

from koordui.notifications.channels import TIMEOUT, DeliveryError, Notice, headline, hosts, invalid
from koordui.notifications.credentials import Credentials
from koordui.notifications.models import Kind

MAX_BYTES = 6000
"""The services take about 20 KB, and JSON can triple the size of a text."""

_SLACK_TOKENS = r"(?P<token_a>[A-Za-z0-9]+)/(?P<token_b>[A-Za-z0-9]+)/(?P<token_c>[A-Za-z0-9]+)/?"
_HOST = r"(?P<host>[A-Za-z0-9.-]+)(?::(?P<port>\d{1,5}))?"
_URLS: dict[str, list[str]] = {
    Kind.SLACK: [rf"https://hooks\.slack\.com/services/{_SLACK_TOKENS}", rf"slack://{_SLACK_TOKENS}"],
    Kind.TEAMS: [
        rf"https://{_HOST}(?P<power_automate>/powerautomate/automations/direct(?:/cu/(?P<routing_id>\d+))?)?"
        r"/workflows/(?P<workflow>[\w-]+)/triggers/manual/paths/invoke/?\?"
        r"(?=(?:.*&)?api-version=(?P<version>[\w-]+)|)(?:.*&)?sig=(?P<signature>[\w-]+)(?:&.*)?",
        rf"workflows?://{_HOST}/(?P<workflow>[\w-]+)/(?P<signature>[\w-]+)/?",
    ],
    Kind.DINGTALK: [
        r"https://oapi\.dingtalk\.com/robot/send\?access_token=(?P<token>[A-Za-z0-9]+)",
        r"dingtalk://(?P<token>[A-Za-z0-9]+)/?",
    ],
    Kind.FEISHU: [
        r"https://open\.feishu\.cn/open-apis/bot/v2/hook/(?P<token>[\w-]+)/?",
        r"feishu://(?P<token>[\w-]+)/?",
    ],
}
EXAMPLES: dict[str, str] = {
    Kind.SLACK: "https://hooks.slack.com/services/T…/B…/…",
    Kind.TEAMS: "https://…/workflows/…/triggers/manual/paths/invoke?…&sig=…",
    Kind.DINGTALK: "https://oapi.dingtalk.com/robot/send?access_token=…",
    Kind.FEISHU: "https://open.feishu.cn/open-apis/bot/v2/hook/…",
}
_PLUGINS: dict[str, str] = {
    Kind.SLACK: "apprise.plugins.slack:NotifySlack",
    Kind.TEAMS: "apprise.plugins.workflows:NotifyWorkflows",
    Kind.DINGTALK: "apprise.plugins.dingtalk:NotifyDingTalk",
    Kind.FEISHU: "apprise.plugins.feishu:NotifyFeishu",
}
# The services share no way to escape markup and mentions, so these characters become ones that look alike.
_LOOKALIKES = str.maketrans("<>@&*_~`[]{}\\", "‹›＠＆∗＿∼ˋ［］｛｝＼")
_LOGGERS = ("apprise", *(f"urllib3.{name}" for name in ("connection", "connectionpool", "response", "util.retry")))

_withheld: ContextVar[list[str] | None] = ContextVar("withheld", default=None)
"""While this thread sends, the log lines of Apprise and urllib3, which can hold the URL."""


def parse(kind: str, credentials: Credentials) -> dict[str, Any]:
    """The arguments for Apprise's plug-in."""
    advice = f"Give the webhook's URL as {Kind(kind).label} shows it: {EXAMPLES[kind]}"
    matches = (re.fullmatch(pattern, credentials.url, re.ASCII) for pattern in _URLS[kind])
    if not (match := next(filter(None, matches), None)):
        raise invalid("url", advice)
    arguments: dict[str, Any] = {name: value for name, value in match.groupdict().items() if value}
    if kind == Kind.TEAMS:
        arguments["port"] = hosts.split(credentials.url, ("https", "workflow", "workflows"), advice).port
    if credentials.secret:
        if not re.fullmatch("[A-Za-z0-9]+", credentials.secret):
            raise invalid("secret", "Give the signing secret as DingTalk shows it. It begins with SEC.")
        arguments["secret"] = credentials.secret
    return arguments


def as_text(text: str) -> str:
    """No service finds markup, a mention or a link in the result."""
    return text.translate(_LOOKALIKES).replace("://", ":\N{ZERO WIDTH SPACE}//")


def _body(kind: str, notices: list[Notice]) -> str:
    newline = "\n\n" if kind == Kind.TEAMS else "\n"
    paragraphs: list[str] = []
    for notice in notices:
        lines = [as_text(line) for line in ([notice.title] if len(notices) > 1 else []) + notice.lines]
        link = f"[Open in koordui]({notice.url})" if kind == Kind.TEAMS and notice.url else notice.url
        paragraph = newline.join(filter(None, [*lines, link]))
        if paragraphs and len("".join([*paragraphs, paragraph]).encode()) > MAX_BYTES:
            paragraphs.append(f"And {len(notices) - len(paragraphs)} more, which the console shows.")
            break
        paragraphs.append(paragraph)
    body = "\n\n".join(paragraphs)
    return html.escape(body, quote=False) if kind == Kind.SLACK else body


def _withhold(record: logging.LogRecord) -> bool:
    if (lines := _withheld.get()) is not None and record.levelno >= logging.WARNING:
        lines.append(record.getMessage() if record.name == "apprise" else "")
    return lines is None


def send(kind: str, credentials: Credentials, notices: list[Notice]) -> None:
    from apprise import AppriseAsset, NotifyFormat

    arguments = parse(kind, credentials)
    if kind == Kind.TEAMS:
        hosts.check(arguments["host"], arguments["port"] or 443)
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_withhold)
    lines: list[str] = []
    previous = _withheld.set(lines)
    try:
        asset = AppriseAsset(app_id="koordui", app_desc="koordui", image_url_mask="", http_redirects=False)
        plugin = pkgutil.resolve_name(_PLUGINS[kind])(asset=asset, cto=TIMEOUT, rto=TIMEOUT, **arguments)
        sent = plugin.send(_body(kind, notices), as_text(headline(notices)), body_format=NotifyFormat.TEXT)
    finally:
        _withheld.reset(previous)
    if not sent:
        service, code = Kind(kind).label, re.search(r"\b(?:error|code)=(-?\d{1,7})\b", " ".join(lines))
        raise DeliveryError(
            f"{service} refused the message, with code {code[1]}." if code else f"koordui could not reach {service}."
        )
