"""The manual stays true: its examples run, its links lead somewhere, and it lists every setting."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from koordui.accounts import tokens
from koordui.sandbox.programs import find
from tests.builders import node
from tests.stack import CLUSTER

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_rest_examples_print_what_their_comments_say(stack, kube, admin):
    kube.create(node("n1", allocatable=8))
    stack.settle()
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/rest.md").read_text(), re.DOTALL))
    path = os.pathsep.join([*(str(Path(find(name)).parent) for name in ("curl", "jq")), os.environ["PATH"]])
    environment = {"PATH": path, "KOORDUI": stack.url, "CLUSTER": CLUSTER, "TOKEN": tokens.issue(admin, "manual")}

    printed = subprocess.check_output(["sh", "-eu", "-c", script], env=environment, text=True)

    assert printed.splitlines() == re.findall(r"^# (.*)", script, re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_setting_is_listed():
    read = set(re.findall(r'env\.\w+\("(\w+)"', (ROOT / "koordui/settings.py").read_text()))

    assert read == set(
        re.findall(r"`((?:KOORDUI_|DATABASE_|REDIS_|KUBE)[A-Z_]+)`", (ROOT / "docs/settings.md").read_text())
    )
