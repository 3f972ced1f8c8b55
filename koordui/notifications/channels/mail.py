"""E-mail, in plain text, through Django's SMTP backend."""

import smtplib
from contextlib import suppress
from email.utils import make_msgid
from urllib.parse import SplitResult, unquote

from django.core.mail import EmailMessage
from django.core.mail.backends.smtp import EmailBackend

from koordui.notifications.channels import TIMEOUT, DeliveryError, Notice, explained, headline, hosts, invalid
from koordui.notifications.credentials import Credentials

_PORTS = {"smtp+tls": 587, "smtps": 465, "smtp": 25}
ADVICE = "Give smtp+tls://USER@HOST:587 for STARTTLS, smtps://USER@HOST:465 for TLS, or smtp://HOST:25 for neither."


class RecipientError(DeliveryError):
    """The mail server works, but it did not take this message."""


def parse(credentials: Credentials) -> SplitResult:
    parts = hosts.split(credentials.url, tuple(_PORTS), ADVICE)
    if parts.password is not None:
        raise invalid("url", "Leave the password out of the URL, and give it in its own field.")
    if parts.query or parts.fragment or parts.path.strip("/"):
        raise invalid("url", ADVICE)
    if parts.username and not credentials.secret:
        raise invalid("secret", "The URL has a user name, so give its password.")
    if credentials.secret and not parts.username:
        raise invalid("url", "A password needs a user name in the URL, as in smtp+tls://USER@HOST:587.")
    if credentials.secret and parts.scheme == "smtp":
        raise invalid("url", "koordui sends no password unencrypted. Use smtp+tls:// or smtps://.")
    if not (credentials.secret + unquote(parts.username or "")).isascii():
        raise invalid("secret", "The user name and the password can have only ASCII characters.")
    return parts


def send(credentials: Credentials, sender: str, recipient: str, notices: list[Notice], footer: str) -> None:
    parts = parse(credentials)
    host, port = parts.hostname or "", parts.port or _PORTS[parts.scheme]
    backend = EmailBackend(
        host,
        port,
        unquote(parts.username or ""),
        credentials.secret,
        use_tls=parts.scheme == "smtp+tls",
        use_ssl=parts.scheme == "smtps",
        timeout=TIMEOUT,
    )
    paragraphs = ["\n".join(filter(None, [notice.title, *notice.lines, notice.url])) for notice in notices]
    headers = {"Auto-Submitted": "auto-generated", "Message-ID": make_msgid(domain=sender.rpartition("@")[2])}
    # Mail programs would decode an encoded word, which can hide a line break.
    subject = headline(notices).replace("=?", "= ?")
    body = "\n\n".join([*paragraphs, f"-- \n{footer}\n"])
    try:
        with explained():
            hosts.resolve(host, port)
            _send(backend, EmailMessage(subject, body, sender, [recipient], headers=headers))
    finally:
        with suppress(OSError):
            backend.close()


def _send(backend: EmailBackend, message: EmailMessage) -> None:
    try:
        backend.open()
        backend.send_messages([message])
    except smtplib.SMTPRecipientsRefused as error:
        code = min(code for code, _ in error.recipients.values())
        raise RecipientError(f"The mail server refused the recipient's address, with code {code}.") from None
    except smtplib.SMTPDataError as error:
        raise RecipientError(f"The mail server refused the message, with code {error.smtp_code}.") from None
    except smtplib.SMTPAuthenticationError:
        raise DeliveryError("The mail server refused the user name or the password.") from None
    except smtplib.SMTPSenderRefused as error:
        raise DeliveryError(f"The mail server refused the sender's address, with code {error.smtp_code}.") from None
    except smtplib.SMTPNotSupportedError:
        raise DeliveryError("The mail server does not offer STARTTLS, or does not take a password.") from None
    except smtplib.SMTPServerDisconnected:
        raise DeliveryError("The mail server stopped answering. Check the URL's scheme and port.") from None
    except smtplib.SMTPResponseException as error:
        raise DeliveryError(f"The mail server refused the connection, with code {error.smtp_code}.") from None
