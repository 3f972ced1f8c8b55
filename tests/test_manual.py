"""The manual stays true: its examples run, its links lead somewhere, and the names that it shows exist."""

import argparse
import importlib
import os
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest
from django.urls import is_valid_path

from koordui.accounts import tokens
from koordui.cli import COMMANDS
from koordui.sandbox.programs import find
from tests.builders import node
from tests.stack import CLUSTER

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MANUAL = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/architecture.md"})]
"""The pages for users, as opposed to those for contributors."""


def found(pattern, pages=MANUAL):
    matches = {match for page in pages for match in re.findall(pattern, page.read_text(), re.MULTILINE)}
    assert matches, pattern
    return matches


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


def test_every_page_is_in_the_readme_and_every_picture_is_shown():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} == found(
        r"\((docs/[\w-]+\.md)", [ROOT / "README.md"]
    )
    assert {picture.name for picture in ROOT.glob("docs/images/*")} == found(r"images/([\w.-]+)\)")


def test_the_imports_in_examples_work():
    for module, names in found(r"^from ([\w.]+) import (.+)"):
        for name in names.split(", "):
            pkgutil.resolve_name(f"{module}:{name}")


def options_of(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"koordui.cli.{command}").add_arguments(parser)
    return set(re.findall(r"--[\w-]+", parser.format_usage()))


def test_the_commands_are_those_that_koordui_has_and_take_the_options_shown():
    examples = found(r"(?:`|\$\(|^(?=koordui .*(?:--|\.gz)))koordui ([a-z]+)([^`#|\n]*)")

    assert {command for command, _ in examples} == COMMANDS.keys()
    for command, arguments in examples:
        assert set(re.findall(r"--[\w-]+", arguments)) <= options_of(command), command


@pytest.mark.parametrize(("command", "page"), [("up", "running"), ("demo", "demo"), ("evaluate", "evaluate")])
def test_a_commands_page_lists_its_options(command, page):
    path = ROOT / f"docs/{page}.md"

    assert found(r"^\| `(--[\w-]+)", [path]) <= options_of(command) <= found(r"`(--[\w-]+)", [path])


def test_the_make_targets_exist():
    assert found(r"(?:^|`)make ([a-z-]+)(?:`|$| +#| ARGS)") <= found(r"^([a-z-]+):", [ROOT / "Makefile"])


def test_the_rest_paths_exist():
    cluster = "/api/v1/clusters/demo/"
    in_text = found(r"`(?:[A-Z]+ )?(?:…/)?([a-z][\w{}/-]*(?:/|\.csv))(?:\?[^`]*)?`") - {"approve/"}
    in_examples = found(r"\$C/([\w/$-]*)")
    absolute = found(r"(/api/(?:v1/[\w{}/.-]*|docs/|schema/))") - {cluster.rstrip("/")}

    def exists(path):
        return is_valid_path(re.sub(r"\{id}|\$change", "1", path))

    assert [path for path in absolute if not exists(path)] == []
    assert [
        path for path in in_text | in_examples if not exists(cluster + path) and not exists(f"/api/v1/{path}")
    ] == []


def source_text():
    folders = [ROOT / name for name in ("koordui", "quotas", "noderesources", "templates")]
    return "".join(
        path.read_text() for folder in folders for kind in ("py", "html") for path in folder.rglob(f"*.{kind}")
    )


def test_the_labels_in_bold_are_in_the_source():
    """Bold text is the label of a button, tab or badge, unless it is a number or begins a list item."""
    source = source_text()

    assert [label for label in found(r"(?<!^- )\*\*([A-Z(][^*\n]*)\*\*") if label not in source] == []


def test_the_codes_and_fields_are_in_the_source():
    words = set(re.findall(r"\w+", source_text()))
    pages = [page for page in MANUAL if page.name != "settings.md"]

    assert found(r"`(?!koordui_)([a-z]+(?:_[a-z]+)+)`", pages) - words == set()
