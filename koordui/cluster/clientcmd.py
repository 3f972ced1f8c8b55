"""Reads, merges and checks kubeconfig files by the rules of client-go's clientcmd, which kubectl uses.

The kubernetes package has other rules: it takes the last current context, and drops fields such as ``as``.
No message here quotes a value from a file, since any value can be a credential.
"""

import base64
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, field

from koordui.core.problems import Invalid, Problem
from koordui.core.yaml_documents import YamlError, load_yaml

T = TypeVar("T")

_SECTIONS = {"clusters": "cluster", "users": "user", "contexts": "context"}
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class KubeconfigError(Invalid):
    def __init__(self, message: str) -> None:
        super().__init__([Problem("kubeconfig", "", "", message)])


class _Entry(Struct, rename="kebab", forbid_unknown_fields=True):
    """An unknown field is an error, since it might restrict what koordui may do or whom it trusts."""


class NamedExtension(Struct):
    name: str = ""
    extension: Any = None


class ClusterInfo(_Entry):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[NamedExtension] = []
    api_version: str = ""
    """Old tools write this, and it has no effect."""

    @property
    def url(self) -> str:
        """With any path prefix. kubectl takes a server without a scheme for plain HTTP."""
        parts = urlsplit(self.server if "://" in self.server else f"http://{self.server}")
        return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"

    @property
    def uses_tls(self) -> bool:
        return self.url.startswith("https:")

    def authorities(self) -> bytes:
        return read_pem("certificate-authority", self.certificate_authority, self.certificate_authority_data)


class ExecEnvVar(_Entry):
    name: str
    value: str = ""


class ExecConfig(_Entry, rename="camel"):
    command: str
    api_version: Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"]
    args: list[str] = []
    env: list[ExecEnvVar] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["", "Never", "IfAvailable", "Always"] = ""


class AuthProviderConfig(_Entry):
    name: str
    config: dict[str, str] = {}


class AuthInfo(_Entry):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    auth_provider: AuthProviderConfig | None = None
    exec: ExecConfig | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}
    extensions: list[NamedExtension] = []

    @property
    def has_certificate(self) -> bool:
        return bool(self.client_certificate or self.client_certificate_data)

    @property
    def has_static_credential(self) -> bool:
        return bool(self.token or self.token_file or self.username or self.has_certificate)


class _ContextInfo(Struct):
    cluster: str = ""
    user: str = ""


class ClientConfig(Struct):
    """Where one context connects, and as whom."""

    cluster: ClusterInfo
    user: AuthInfo


class MergedKubeconfig:
    """The first file to set the current context, or to define a name, wins. Missing and empty files are skipped."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.current_context = ""
        self._entries: dict[str, dict[str, tuple[Path, dict[str, Any]]]] = {kind: {} for kind in _SECTIONS.values()}
        for file in files:
            self._add(file, _read_document(file))

    @property
    def contexts(self) -> list[str]:
        return list(self._entries["context"])

    def client_config(self, context: str) -> ClientConfig:
        names = self._entry("context", context, _ContextInfo)
        cluster = self._entry("cluster", names.cluster, ClusterInfo)
        # A plain HTTP server, such as `kubectl proxy`, needs no user.
        has_user = names.user in self._entries["user"] or (names.user and cluster.uses_tls)
        user = self._entry("user", names.user, AuthInfo) if has_user else AuthInfo()
        return ClientConfig(cluster, user)

    def _add(self, file: Path, document: dict[str, Any]) -> None:
        self.current_context = self.current_context or _convert(document.get("current-context", ""), str, str(file))
        for section, kind in _SECTIONS.items():
            entries: dict[str, tuple[Path, dict[str, Any]]] = {}
            where = f"The {section} in {file}"
            for named in _convert(document.get(section, []), list[dict[str, Any]], where):
                if (name := _convert(named.get("name", ""), str, where)) in entries:
                    raise KubeconfigError(f"{file} defines the {kind} {name!r} twice. Remove one of them.")
                entries[name] = file, _with_absolute_paths(_convert(named.get(kind, {}), dict[str, Any], where), file)
            self._entries[kind] |= {name: entry for name, entry in entries.items() if name not in self._entries[kind]}

    def _entry(self, kind: str, name: str, struct: type[T]) -> T:
        if name not in self._entries[kind]:
            raise KubeconfigError(f"The kubeconfig has no {kind} {name!r}. Check it with `kubectl config view`.")
        file, fields = self._entries[kind][name]
        entry = _convert(fields, struct, where := f"The {kind} {name!r} in {file}")
        if isinstance(entry, ClusterInfo) and (defect := _cluster_defect(entry)):
            raise KubeconfigError(f"{where} {defect}")
        if isinstance(entry, AuthInfo) and (defect := _user_defect(entry)):
            raise KubeconfigError(f"{where} {defect}")
        return entry


def _read_document(file: Path) -> dict[str, Any]:
    try:
        document = next(load_yaml(file.read_bytes(), typed=True, unique_keys=False), None) or {}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise KubeconfigError(f"The kubeconfig {file} cannot be read: {error.strerror}.") from None
    except YamlError as error:
        where = f" at {line[0]}" if (line := re.match(r"line \d+", str(error))) else ""
        raise KubeconfigError(f"The kubeconfig {file} is not valid YAML{where}. Check it with kubectl.") from None
    if not isinstance(document, dict) or (document.get("kind") or "Config") != "Config":
        raise KubeconfigError(f"{file} is not a kubeconfig. Check it with kubectl.")
    return document


def _convert(value: object, expected: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        raise KubeconfigError(f"{where} cannot be used: {error}. Correct or remove that field.") from None


def _with_absolute_paths(fields: dict[str, Any], file: Path) -> dict[str, Any]:
    """Paths are relative to the file that names them. A command without a slash is looked up on PATH."""

    def absolute(path: object) -> object:
        return os.path.abspath(file.parent / path) if path and isinstance(path, str) else path

    resolved = fields | {name: absolute(fields[name]) for name in _PATHS if name in fields}
    if isinstance(plugin := fields.get("exec"), dict) and os.sep in str(plugin.get("command")):
        resolved["exec"] = plugin | {"command": absolute(plugin["command"])}
    return resolved


def is_url(text: str, schemes: Iterable[str]) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _cluster_defect(cluster: ClusterInfo) -> str:
    has_scheme = "://" in cluster.server
    server = cluster.server if has_scheme else f"http://{cluster.server}"
    if not is_url(server, ("http", "https")) or (not has_scheme and "/" in cluster.server.rstrip("/")):
        return "has no valid server. Write it as https://HOST:PORT."
    if "@" in urlsplit(server).netloc:
        return "has a user name in its server. Put the credentials in the context's user instead."
    if cluster.proxy_url and not is_url(cluster.proxy_url, ("http", "https", "socks5")):
        return "has an invalid proxy-url. It must start with http://, https:// or socks5://."
    if cluster.certificate_authority and cluster.certificate_authority_data:
        return "has both certificate-authority and certificate-authority-data. Remove one of them."
    has_authority = cluster.certificate_authority or cluster.certificate_authority_data
    if has_authority and cluster.insecure_skip_tls_verify and cluster.uses_tls:
        return "has both a certificate authority and insecure-skip-tls-verify. Remove one of them."
    return ""


def _user_defect(user: AuthInfo) -> str:
    exclusive = {
        "a token and a user name or password": (user.token or user.token_file) and (user.username or user.password),
        "client-certificate and client-certificate-data": user.client_certificate and user.client_certificate_data,
        "client-key and client-key-data": user.client_key and user.client_key_data,
        "exec and auth-provider": user.exec and user.auth_provider,
    }
    if both := next((names for names, has_both in exclusive.items() if has_both), ""):
        return f"has both {both}. Remove one of them."
    if user.has_certificate and not (user.client_key or user.client_key_data):
        return "has a client certificate without its key. Add client-key or client-key-data."
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        return "has as-uid, as-groups or as-user-extra without `as`. Add the user to impersonate."
    if user.exec and user.exec.api_version.endswith("/v1") and not user.exec.interactive_mode:
        return "has an exec plug-in without interactiveMode. Set that to Never or IfAvailable."
    if user.auth_provider and user.auth_provider.name != "oidc":
        return (
            f"has the auth-provider {user.auth_provider.name!r}, which kubectl no longer supports either. "
            "Use an exec plug-in, such as gke-gcloud-auth-plugin or kubelogin."
        )
    return ""


def read_file(name: str, path: str) -> bytes:
    """The content of the file at `path`, which the kubeconfig's field `name` gives."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        # A key that was pasted into the wrong field is not shown as a path.
        shown = f" {path}" if len(path) < 200 else ""
        raise KubeconfigError(f"The kubeconfig's {name}{shown} cannot be read: {error.strerror}.") from None


def read_pem(name: str, path: str, data: str) -> bytes:
    """What the field `name` gives as a file, or NAME-data in base64. Empty if neither is set."""
    if path:
        if not (content := read_file(name, path)):
            raise KubeconfigError(f"The kubeconfig's {name} {path} is empty.")
        return content
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise KubeconfigError(f"The kubeconfig's {name}-data is not valid base64.") from None
