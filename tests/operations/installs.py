"""Installs koordui afresh, which takes minutes, so `make test` leaves it out. Run it with `make check-install`."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import urllib3

from tests.cli.conftest import Koordui

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_koordui_runs_the_demo_from_an_empty_folder(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, package = [tmp_path / "venv/bin/pip", "--quiet", "--disable-pip-version-check"], f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-compile", "--constraint", ROOT / "requirements.lock", package], check=True)

    monkeypatch.setattr(Koordui, "program", [tmp_path / "venv/bin/koordui"])
    demo = Koordui("demo", "--nodes", 10, "--listen", "127.0.0.1:0", "--data-dir", tmp_path / "data")
    try:
        demo.serving().synced()
        assets = re.findall(r'(?:href|src)="(/static/[^"#]+)', urllib3.request("GET", demo.url).data.decode())
        assert assets
        assert {urllib3.request("GET", demo.url + asset).status for asset in assets} == {200}
        token = Koordui("token", "admin", "--data-dir", demo.data)
        assert token.end() == 0
        assert demo.get("/api/v1/clusters/demo/quotas/", token.output.strip())["count"] > 30
    finally:
        demo.end(signal.SIGTERM)
    assert "Traceback" not in demo.output
    assert not list(Path.cwd().iterdir())
