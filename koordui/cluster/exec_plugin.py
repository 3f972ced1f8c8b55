"""Runs a kubeconfig's exec plug-in, such as ``aws eks get-token``, as client-go does."""

import base64
import contextlib
import logging
import os
import re
import shutil
import signal
import subprocess
import tempfile
from datetime import datetime

import msgspec

from koordui.cluster.clientcmd import ClusterInfo, ExecConfig, KubeconfigError
from koordui.core.kinds import ApiStruct
from koordui.core.yaml_documents import load_yaml

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class ExecCredentialStatus(ApiStruct):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(ApiStruct):
    api_version: str = ""
    status: ExecCredentialStatus = msgspec.field(default_factory=ExecCredentialStatus)


def run_plugin(plugin: ExecConfig, cluster: ClusterInfo) -> ExecCredentialStatus:
    """Raises KubeconfigError. Its message is shown to every user, so it never quotes what the plug-in printed."""
    if plugin.interactive_mode == "Always":
        raise _failure(plugin, "needs a terminal, and koordui has none. Set its interactiveMode to IfAvailable.")
    output = _output(plugin, cluster)
    try:
        credential = msgspec.convert(next(load_yaml(output, typed=True), None), _ExecCredential)
    except ValueError:
        raise _failure(plugin, "printed something other than an ExecCredential.") from None
    status = credential.status
    if credential.api_version != plugin.api_version:
        raise _failure(plugin, f"did not answer in {plugin.api_version}. Correct its apiVersion, or upgrade it.")
    if bool(status.client_certificate_data) != bool(status.client_key_data):
        raise _failure(plugin, "returned only one of a client certificate and its key.")
    if not status.token and not status.client_certificate_data:
        raise _failure(plugin, "returned neither a token nor a client certificate.")
    return status


def _failure(plugin: ExecConfig, what: str) -> KubeconfigError:
    hint = " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", plugin.install_hint).split())
    return KubeconfigError(f"The kubeconfig's exec plug-in {plugin.command} {what} {hint}".rstrip())


def _exec_info(plugin: ExecConfig, cluster: ClusterInfo) -> str:
    spec: dict[str, object] = {"interactive": False}
    if plugin.provide_cluster_info:
        fields = {
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": base64.b64encode(cluster.authorities()).decode(),
            "proxy-url": cluster.proxy_url,
            "disable-compression": cluster.disable_compression,
        }
        config = next((named.extension for named in cluster.extensions if named.name == _CLUSTER_EXTENSION), None)
        spec["cluster"] = {name: value for name, value in fields.items() if value} | {"config": config}
    return msgspec.json.encode({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}).decode()


def _output(plugin: ExecConfig, cluster: ClusterInfo) -> bytes:
    # The command is looked up on koordui's PATH, even if the plug-in's env sets another.
    if not (program := shutil.which(plugin.command)):
        raise _failure(plugin, "was not found, or is not executable. Install it where koordui runs.")
    environment = os.environ | {variable.name: variable.value for variable in plugin.env}
    environment["KUBERNETES_EXEC_INFO"] = _exec_info(plugin, cluster)
    with tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                [program, *plugin.args],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise _failure(plugin, f"cannot be started: {getattr(error, 'strerror', error)}.") from None
        with process:
            try:
                output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
                if not process.returncode:
                    return output
                what = f"failed with exit status {process.returncode}."
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                what = f"did not finish within {TIMEOUT_SECONDS:g} s."
        errors.seek(0)
        if printed := _masked(errors.read(2**16).decode(errors="replace"), plugin):
            log.warning("The exec plug-in %s printed: %s", plugin.command, printed)
    raise _failure(plugin, f"{what} koordui's log has its error output. If it needs you to sign in, run kubectl once.")


def _masked(text: str, plugin: ExecConfig) -> str:
    """The end of the error output, without the plug-in's arguments and variables, or anything like a credential."""
    given = [*(variable.value for variable in plugin.env), *(argument.split("=", 1)[-1] for argument in plugin.args)]
    for value in sorted(given, key=len, reverse=True):
        text = text.replace(value, "***") if len(value) >= 6 else text
    text = re.sub(r"(?i)((?:token|secret|password|key)\w*[\"']?\s*[=:]\s*|bearer\s+)\S+", r"\1***", text)
    text = re.sub(r"[\w.+/=~-]{20,}", lambda word: word[0] if word[0].endswith(("Error", "Exception")) else "***", text)
    return " ".join(text.split())[-500:]
