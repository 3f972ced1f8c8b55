"""A person's own notifications, and the pages on which admins set destinations."""

from urllib.parse import urlsplit

from django.conf import settings
from django.contrib import messages
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_safe

from koordui.accounts.access import access_of
from koordui.accounts.forms import errors_on
from koordui.accounts.models import Role
from koordui.core.problems import Invalid
from koordui.notifications import destinations
from koordui.notifications.forms import DestinationForm, SubscriptionForm
from koordui.notifications.models import Destination, Kind
from koordui.web.tables import paged


def _shared(request: HttpRequest) -> QuerySet[Destination]:
    access_of(request).require(Role.ADMIN)
    return destinations.with_outbox().filter(user=None)


def _test(request: HttpRequest, destination: Destination) -> None:
    try:
        destinations.send_test(access_of(request).actor, destination)
    except Invalid as error:
        messages.error(request, str(error))


def subscription(request: HttpRequest) -> HttpResponse:
    access, server = access_of(request), Destination.objects.mail_server()
    destination, domains = destinations.own(access.user), server.domains if server else []
    if request.POST.get("do") == "test":
        _test(request, destination)
        return redirect("notifications")
    form = SubscriptionForm(destination, domains, request.POST or None)
    if form.is_valid():
        with errors_on(form):
            destinations.save(access.actor, destinations.own(access.user), **form.cleaned_data)
            messages.success(request, "Your choices are saved.")
            return redirect("notifications")
    context = {
        "form": form,
        "destination": destination,
        "domains": domains,
        "mail_is_off": server and not server.enabled,
    }
    return render(request, "notifications/subscription.html", context)


@require_safe
def destination_list(request: HttpRequest) -> HttpResponse:
    page, server = paged(request, _shared(request)), Destination.objects.mail_server()
    context = {
        "page": page,
        "kinds": [kind for kind in Kind if kind != (Kind.SMTP if server else Kind.EMAIL)],
        "testing": any(destination.testing for destination in page),
        "people": Destination.objects.subscribed().exclude(user=None).count(),
        "server": server,
        "link_url": settings.LINK_URL,
        "links_are_local": urlsplit(settings.LINK_URL).hostname in ("localhost", "127.0.0.1", "::1"),
    }
    return render(request, "notifications/destination_list.html", context)


def new_destination(request: HttpRequest, kind: str) -> HttpResponse:
    access_of(request).require(Role.ADMIN)
    if kind not in Kind.values:
        raise Http404("There is no such kind of destination.")
    return _edit(request, Destination(kind=kind), Destination(kind=kind))


def destination_detail(request: HttpRequest, pk: int) -> HttpResponse:
    destination = get_object_or_404(_shared(request), pk=pk)
    match request.POST.get("do"):
        case "test":
            _test(request, destination)
            return redirect("destinations")
        case "delete":
            destinations.delete(access_of(request).actor, destination)
            messages.success(request, f"{destination} is deleted.")
            return redirect("destinations")
    return _edit(request, destination, get_object_or_404(Destination, pk=pk))


def _edit(request: HttpRequest, shown: Destination, edited: Destination) -> HttpResponse:
    """They are two copies, because a save that is refused leaves its copy half edited."""
    form = DestinationForm(shown, request.POST or None)
    if form.is_valid():
        with errors_on(form):
            destinations.save(access_of(request).actor, edited, **form.cleaned_data)
            messages.success(request, f"{edited} is saved.")
            return redirect("destinations")
    retype = request.POST.get("url") or request.POST.get("secret")
    return render(request, "notifications/destination.html", {"form": form, "destination": shown, "retype": retype})
