"""A form that is sent twice, by a double click or a reload, writes once, and both requests get the same answer.

Django masks the CSRF token anew each time that it renders a page, so the token and the content identify a submission.
Every write adds to the history. A form that added nothing was refused, and can be sent again.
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

MOST_OBJECTS = 100
SECRET_GONE = "This was already done, and was not done again. Its token or password is no longer shown."

_submission: ContextVar[int | None] = ContextVar("submission", default=None)
"""Of the form that is being handled."""


class _Answer(Struct):
    status: int
    headers: dict[str, str]
    content: bytes
    messages: list[tuple[int, str]]
    """For the page that it redirects to."""
    new_session: str | None
    """A change of one's own password replaces the session, and a double click drops the answer that says so."""
    written: list[tuple[str, str]]
    """Each cluster and object, as the history names them."""
    last_entry: int

    @property
    def outdated(self) -> bool:
        """Whether the same form now asks for something new, as a freeze does after a thaw.

        That never holds for a page, since the browser sends its form again on every reload.
        """
        later = AuditEntry.objects.filter(pk__gt=self.last_entry, object__in=[name for _, name in self.written])
        return "Location" in self.headers and not set(later.values_list("cluster", "object")).isdisjoint(self.written)


def set_result_url(location: str) -> None:
    """Call it in a write's transaction. Should the server die before it answers, the form then leads to this page."""
    if pk := _submission.get():
        IdempotentRequest.objects.filter(pk=pk).update(location=location)


def with_secret(response: HttpResponse) -> HttpResponse:
    """Mark a page that shows a new token or password, so that it is kept only briefly."""
    vars(response)["has_secret"] = True
    return response


def idempotent_forms(get_response: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        if request.method != "POST" or request.path_info.startswith("/api/") or "HX-Request" in request.headers:
            return get_response(request)
        if not isinstance(user := request.user, User) or not (page := _page(request)):
            return get_response(request)
        try:
            with idempotency.lock_request(user, f"{page} {_content(request)}", page) as claim:
                if claim.response is None:
                    location = claim.submission.location
                    return HttpResponseRedirect(location) if location else _submit(get_response, request, claim)
                if not (answer := msgspec.json.decode(claim.response, type=_Answer)).outdated:
                    return _replay(request, answer)
                claim.forget()
        except RequestRefused as refused:
            return error_response(request, refused.status, refused.problems[0])
        return middleware(request)

    return middleware


def _page(request: HttpRequest) -> str:
    """What identifies the rendered page. The cookie changes at each sign-in, so no answer outlives its session."""
    token = request.POST.get("csrfmiddlewaretoken") or request.headers.get("X-CSRFToken")
    return f"{request.META.get('CSRF_COOKIE')} {token}" if token else ""


def _content(request: HttpRequest) -> str:
    """Not the raw body, since each multipart request has a boundary of its own."""
    content = hashlib.sha256(ascii([request.get_full_path(), sorted(request.POST.lists())]).encode())
    for name in request.FILES:
        for upload in request.FILES.getlist(name):
            for chunk in upload.chunks():
                content.update(chunk)
            upload.seek(0)
    return content.hexdigest()


def _last_entry() -> int:
    return AuditEntry.objects.aggregate(last=Max("pk"))["last"] or 0


def _submit(get_response: Handler, request: HttpRequest, claim: idempotency.RequestLock) -> HttpResponseBase:
    name, session, before = request.user.get_username(), request.session.session_key, _last_entry()
    handling = _submission.set(claim.submission.pk)
    try:
        response = get_response(request)
    finally:
        _submission.reset(handling)
    own = AuditEntry.objects.filter(pk__gt=before).exclude(outcome__in=("failed", "conflict"))
    # Filtered here, so that the database reads only the newest rows and not all of the user's.
    written = [
        (cluster, what)
        for who, token, cluster, what in own.values_list("actor", "token", "cluster", "object")
        if (who, token) == (name, "")
    ]
    if written and isinstance(response, HttpResponse):
        answer = _Answer(
            status=response.status_code,
            headers=dict(response.headers),
            content=response.content,
            messages=_waiting_messages(request) if "Location" in response else [],
            new_session=request.session.session_key if request.session.session_key != session else None,
            written=written[:MOST_OBJECTS],
            last_entry=_last_entry(),
        )
        later = replace(answer, new_session=None)
        if "has_secret" in vars(response):
            # With nothing written, it is never outdated.
            told = [(messages.INFO, SECRET_GONE)]
            later = _Answer(302, {"Location": request.get_full_path()}, b"", told, None, written=[], last_entry=0)
        claim.save_response(msgspec.json.encode(answer), msgspec.json.encode(later) if later != answer else b"")
        # A script may send all of its forms with one token. Only its latest can be a repeat.
        claim.forget_others()
    return response


def _waiting_messages(request: HttpRequest) -> list[tuple[int, str]]:
    storage = messages.get_messages(request)
    waiting = [(message.level, str(message)) for message in storage]
    storage.used = False  # type: ignore[union-attr]
    return waiting


def _replay(request: HttpRequest, answer: _Answer) -> HttpResponse:
    waiting = _waiting_messages(request)
    for level, text in answer.messages:
        if (level, text) not in waiting:
            messages.add_message(request, level, text)
    # The session that came with the request is gone only if the first request has just replaced it.
    if answer.new_session and not request.session.exists(request.session.session_key or ""):
        request.session = type(request.session)(answer.new_session)
        request.session.modified = True
    return HttpResponse(answer.content, status=answer.status, headers=answer.headers)
