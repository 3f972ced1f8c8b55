"""Every URL, with every method and every role."""

import html
import re
from urllib.parse import urljoin, urlsplit

import pytest
from django.urls import resolve

from tests.people import PAGES
from tests.urls import routes
from tests.urls.visitor import Visitor, is_rest
from tests.urls.world import TELL_TALE

METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE")
OUTSIDERS = routes.EVERYONE - routes.VIEWERS

pytestmark = pytest.mark.usefixtures("unhurried")


def turned_away(answer):
    return answer.status in (401, 403, 404, 405) or answer.location.startswith("/sign-in/")


def may(who, case):
    if who == "read-only" and not is_rest(case.path):
        who = "anonymous"
    return who in case.allowed and not (who == "read-only" and case.writes)


def told(answer, *asked):
    """The tell-tales in an answer that were not in its request."""
    return set(TELL_TALE.findall(answer.text + answer.location)) - set(TELL_TALE.findall(str(asked)))


def test_every_url_is_in_the_table(ids):
    assert {case.route for case in routes.cases(ids)} == routes.known().keys()


@pytest.mark.parametrize("who", sorted(routes.EVERYONE))
def test_a_role_gets_in_only_where_it_may_and_learns_nothing_else(ids, who):
    visitor, faults, seen = Visitor(who), [], set()
    for case in routes.cases(ids):
        answer = visitor.ask(case.method, case.path, case.body)
        if case.writes:
            right = answer.wrote == may(who, case) and answer.status < 500
        elif may(who, case):
            status = case.status[who] if isinstance(case.status, dict) else case.status
            right = answer.status == status if status else answer.status < 400 and not turned_away(answer)
        else:
            # A change to a quota that is out of sight is one to a quota that does not exist.
            right = turned_away(answer) or (answer.status == 400 and '"not_found"' in answer.text)
        if not right or (answer.wrote and not case.writes):
            faults.append(
                f"{case.method} {case.path} {case.body}: {answer.status}, {answer.wrote=}, {answer.text[:300]}"
            )
        seen |= (words := told(answer, case.path, case.body))
        if words and who in OUTSIDERS:
            faults.append(f"{case.method} {case.path} {case.body} tells of {words}")
    assert not faults, "\n".join(faults)
    if who == "global-admin":
        kinds = "top sibling origin gone orphan node pool rule namespace pod neighbour guest job reason user group"
        kinds += " taint cards gang victim"
        assert {word.replace(",", "") for word in seen} >= {
            "7919",
            "6133",
            "80713m",
            "hush-resource",
            *(f"hush-{kind}" for kind in kinds.split()),
        }


@pytest.mark.parametrize("who", sorted(routes.EVERYONE))
def test_no_other_method_gets_further(ids, who):
    visitor, faults, by_route = Visitor(who), [], {}
    for case in routes.cases(ids):
        by_route.setdefault(case.route, []).append(case)
    for listed in by_route.values():
        path = listed[0].path
        admitted = any(may(who, case) for case in listed if case.path.split("?")[0] == path.split("?")[0])
        for method in set(METHODS) - {case.method for case in listed}:
            answer = visitor.ask(method, path)
            if method == "HEAD" or not is_rest(path):
                # A page may take any method for a GET, and answer OPTIONS with nothing but its methods.
                right = turned_away(answer) or ((admitted or not answer.text) and answer.status < 500)
            else:
                right = turned_away(answer)
            if not right or answer.wrote or (who in OUTSIDERS and told(answer, path)):
                faults.append(f"{method} {path}: {answer.status}, wrote={answer.wrote}")
    assert not faults, "\n".join(faults)


def test_no_link_leads_a_subtree_admin_out_of_the_subtree_or_to_a_refusal(ids):
    visitor, queue, visited, faults = Visitor("subtree-admin"), [f"{PAGES}/"], set(), []
    for url in queue:
        answer = visitor.ask("GET", url)
        if answer.status >= 400 or told(answer):
            faults.append(f"{url}: {answer.status}, tells of {told(answer)}")
        for link in re.findall(r'(?:href|hx-get)="([/?][^"#]*)', answer.text):
            target = urlsplit(urljoin(url, html.unescape(link)))
            # Each page once with each kind of query.
            key = target.path, tuple(re.findall(r"(\w+)=", target.query)[-1:])
            if key not in visited and not target.path.startswith("/static/"):
                visited.add(key)
                queue.append(target.geturl())
    assert not faults, "\n".join(faults)
    reached = {resolve(path).url_name for path, _ in visited}
    assert reached >= {"quota-runtime", "quota-history", "pending-group", "change-revert", "audit", "usage", "grants"}


def test_a_refusal_by_the_cluster_is_withheld_if_it_names_a_hidden_quota(ids):
    assert '"refused"' in ids["refusal"]
    assert not TELL_TALE.search(ids["refusal"])
    assert (
        "clash with hush-sibling" in Visitor("cluster-viewer").ask("GET", f"{PAGES}/changes/{ids['own_failed']}/").text
    )
