"""A form that is sent twice, by a double click or a reload, writes once, and both requests get the same response.

Django masks the CSRF token differently each time that it renders a page, so the token and the form's content identify
one submission. Every write adds an audit entry, so a form that added none was refused, and can be sent again.
"""

import hashlib
from contextvars import ContextVar

import msgspec
from django.contrib import messages
from django.contrib.auth.models import User
from django.db.models import Max
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseRedirect
from msgspec import Struct
from msgspec.structs import replace

from koordui.audit.models import AuditEntry
from koordui.web import idempotency
from koordui.web.errors import RequestRefused
from koordui.web.middleware import Handler
from koordui.web.models import IdempotentRequest
from koordui.web.views import error_response

MAX_OBJECTS = 100
SECRET_GONE = "This was already done, and was not done again. Its token or password is no longer shown."

_request_id: ContextVar[int | None] = ContextVar("submission", default=None)
"""The id of the IdempotentRequest for the form that is being handled."""


class _StoredResponse(Struct):
    status: int
    headers: dict[str, str]
    content: bytes
    messages: list[tuple[int, str]]
    """Django's messages, for the page that the response redirects to."""
    new_session: str | None
    """Changing one's own password replaces the session, and a double click loses the response with the new cookie."""
    written: list[tuple[str, str]]
    """The cluster and object of each audit entry that the request added."""
    last_entry: int

    @property
    def outdated(self) -> bool:
        """Whether the objects have changed since, so that the same form is a new request, like a second freeze.

        This is true only of a redirect, since the browser sends the form again at every reload of a page.
        """
        later = AuditEntry.objects.filter(pk__gt=self.last_entry, object__in=[name for _, name in self.written])
        return "Location" in self.headers and not set(later.values_list("cluster", "object")).isdisjoint(self.written)


def set_result_url(location: str) -> None:
    """Call it in a write's transaction. If the process dies before it responds, a repeat goes to this page."""
    if pk := _request_id.get():
        IdempotentRequest.objects.filter(pk=pk).update(location=location)


class SecretResponse(HttpResponse):
    """A page that shows a new token or password. It is stored only for a few minutes."""


def idempotent_forms(get_response: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        if request.method != "POST" or request.path_info.startswith("/api/") or "HX-Request" in request.headers:
            return get_response(request)
        if not isinstance(user := request.user, User) or not (page := _page_key(request)):
            return get_response(request)
        try:
            with idempotency.lock_request(user, f"{page} {_content_hash(request)}", page) as lock:
                if lock.response is None:
                    location = lock.stored.location
                    return HttpResponseRedirect(location) if location else _submit(get_response, request, lock)
                if not (stored := msgspec.json.decode(lock.response, type=_StoredResponse)).outdated:
                    return _replay(request, stored)
                lock.forget()
        except RequestRefused as refused:
            return error_response(request, refused.status, refused.problems[0])
        return middleware(request)

    return middleware


def _page_key(request: HttpRequest) -> str:
    """Identifies the rendered page. The cookie changes at each sign-in, so no response outlives its session."""
    token = request.POST.get("csrfmiddlewaretoken") or request.headers.get("X-CSRFToken")
    return f"{request.META.get('CSRF_COOKIE')} {token}" if token else ""


def _content_hash(request: HttpRequest) -> str:
    """A hash of the form's data. The raw body would not do, since each multipart request has its own boundary."""
    content = hashlib.sha256(ascii([request.get_full_path(), sorted(request.POST.lists())]).encode())
    for name in request.FILES:
        for upload in request.FILES.getlist(name):
            for chunk in upload.chunks():
                content.update(chunk)
            upload.seek(0)
    return content.hexdigest()


def _last_entry() -> int:
    return AuditEntry.objects.aggregate(last=Max("pk"))["last"] or 0


def _submit(get_response: Handler, request: HttpRequest, lock: idempotency.RequestLock) -> HttpResponseBase:
    name, session, before = request.user.get_username(), request.session.session_key, _last_entry()
    previous = _request_id.set(lock.stored.pk)
    try:
        response = get_response(request)
    finally:
        _request_id.reset(previous)
    own = AuditEntry.objects.filter(pk__gt=before).exclude(outcome__in=("failed", "conflict"))
    # Filtered here, so that the database reads only the newest rows and not all of the user's.
    written = [
        (cluster, what)
        for who, token, cluster, what in own.values_list("actor", "token", "cluster", "object")
        if (who, token) == (name, "")
    ]
    if written and isinstance(response, HttpResponse):
        new_session = request.session.session_key if request.session.session_key != session else None
        if new_session:
            # A repeat loads this session once the response is stored, which is before SessionMiddleware saves it.
            request.session.save()
        stored = _StoredResponse(
            status=response.status_code,
            headers=dict(response.headers),
            content=response.content,
            messages=_pending_messages(request) if "Location" in response else [],
            new_session=new_session,
            written=written[:MAX_OBJECTS],
            last_entry=_last_entry(),
        )
        redacted = replace(stored, new_session=None)
        if isinstance(response, SecretResponse):
            # With nothing written, it is never outdated.
            notice = [(messages.INFO, SECRET_GONE)]
            redacted = _StoredResponse(
                302, {"Location": request.get_full_path()}, b"", notice, None, written=[], last_entry=0
            )
        lock.save_response(msgspec.json.encode(stored), msgspec.json.encode(redacted) if redacted != stored else b"")
        # A script may send all of its forms with one token. Only its latest form can be a repeat.
        lock.forget_others()
    return response


def _pending_messages(request: HttpRequest) -> list[tuple[int, str]]:
    storage = messages.get_messages(request)
    pending = [(message.level, str(message)) for message in storage]
    storage.used = False  # type: ignore[union-attr]
    return pending


def _replay(request: HttpRequest, stored: _StoredResponse) -> HttpResponse:
    pending = _pending_messages(request)
    for level, text in stored.messages:
        if (level, text) not in pending:
            messages.add_message(request, level, text)
    # The session that came with the request is gone only if the first request has just replaced it.
    if stored.new_session and not request.session.exists(request.session.session_key or ""):
        request.session = type(request.session)(stored.new_session)
        request.session.modified = True
    return HttpResponse(stored.content, status=stored.status, headers=stored.headers)
