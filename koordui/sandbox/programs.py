"""Finds the programs that koordui runs, and installs the missing ones from conda-forge."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from koordui.sandbox.processes import StartError

PACKAGES = {
    "curl": "curl",
    "docker-compose": "docker-compose",
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "helm3": "kubernetes-helm 3.*",
    "helm4": "kubernetes-helm 4.*",
    "jq": "jq",
    "kube-apiserver": "kubernetes-server 1.34.*",
    "kubectl": "kubernetes-client 1.34.*",
    "postgres": "postgresql",
    "redis-server": "redis-server",
    "traefik": "traefik",
}
_EXECUTABLES = {"helm3": "helm", "helm4": "helm"}


def find(program: str) -> Path:
    """The program on PATH, or else in the user's cache, where it is installed on first use."""
    if found := shutil.which(program):
        return Path(found).absolute()
    return install(program, platformdirs.user_cache_path("koordui") / "programs")


def install(program: str, folder: Path) -> Path:
    """Install under `folder`, unless that is done. Several processes may ask at once."""
    prefix = folder / program
    done = prefix / ".installed"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{program}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            print(f"{program} is not on PATH: installing it from conda-forge into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            _run_installer(program, prefix)
            done.touch()
    return prefix / "bin" / _EXECUTABLES.get(program, program)


def _run_installer(program: str, prefix: Path) -> None:
    # In a process of its own, so that the solver's memory and threads do not stay in a long-lived caller.
    script = Path(__file__).with_name("installer.py")
    result = subprocess.run([sys.executable, "-P", script, PACKAGES[program], prefix], capture_output=True, text=True)
    if result.returncode:
        raise StartError(
            f"Could not install {program} from conda-forge: {result.stderr.strip() or 'the installer was killed'}\n"
            f"Check the network, put {program} on PATH yourself, or run koordui with Docker Compose."
        )
