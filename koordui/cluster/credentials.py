"""The credential of a kubeconfig's user, kept until it expires or the API server refuses it."""

import base64
import contextlib
import math
import ssl
import threading
import time

import certifi
import msgspec
from msgspec import Struct

from koordui.cluster.clientcmd import AuthInfo, ClientConfig, KubeconfigError, read_file, read_pem
from koordui.cluster.exec_plugin import run_plugin
from koordui.core.digests import digest

FILE_SECONDS = 60
"""How often a token or a certificate is read again from its file."""
FAILURE_SECONDS = 5
"""A plug-in that fails, or whose credentials keep being refused, is run at most this often."""


class Credential(Struct, frozen=True, eq=False):
    authorization: str = ""
    certificate: bytes = b""
    """A client certificate and its key, in PEM."""
    expires: float = math.inf

    def __repr__(self) -> str:
        return "Credential(...)"


class CredentialSource:
    """Get it with `source_for`. It is safe to share between threads, and renews the credential in one at a time."""

    def __init__(self, config: ClientConfig) -> None:
        self._cluster, self._user = config.cluster, config.user
        self._token = config.user.token
        self._oidc = dict(config.user.auth_provider.config) if config.user.auth_provider else {}
        self._credential: Credential | None = None
        self._refused: Credential | None = None
        self._failure, self._failed_at = "", -math.inf
        self._replaced_at = -math.inf
        """When a refused credential was last replaced."""
        self._renewing = threading.Lock()

    def current(self) -> Credential:
        """Raises KubeconfigError."""
        with self._renewing:
            credential = self._credential
            if credential and credential is not self._refused and time.time() < credential.expires:
                return credential
            if time.monotonic() - self._failed_at < FAILURE_SECONDS:
                raise KubeconfigError(self._failure)
            try:
                self._credential = self._renew()
            except KubeconfigError as error:
                self._failure, self._failed_at = str(error), time.monotonic()
                raise
            if credential and credential is self._refused:
                self._replaced_at = time.monotonic()
            return self._credential

    def refused(self, credential: Credential) -> None:
        """Call this after a 401. Many requests can fail with one credential, and it is renewed only once."""
        if credential is self._credential and time.monotonic() - self._replaced_at >= FAILURE_SECONDS:
            self._refused = credential

    def _renew(self) -> Credential:
        user = self._user
        if user.exec and not user.has_static_credential:
            status = run_plugin(user.exec, self._cluster)
            return Credential(
                status.token and f"Bearer {status.token}",
                f"{status.client_certificate_data}\n{status.client_key_data}".strip().encode(),
                status.expiration_timestamp.timestamp() if status.expiration_timestamp else math.inf,
            )
        authorization, expires = "", time.time() + FILE_SECONDS
        if user.token or user.token_file:
            authorization = f"Bearer {self._read_token()}"
        elif user.username:
            authorization = "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
        elif user.auth_provider:
            token = _oidc_token(self._oidc)
            authorization, expires = f"Bearer {token}", _expiry(token)
        return Credential(authorization, _client_certificate(user), expires)

    def _read_token(self) -> str:
        """The file wins over `token`. If it cannot be read, as while it is being replaced, the last token is kept."""
        if path := self._user.token_file:
            try:
                self._token = read_file("tokenFile", path).decode(errors="replace").strip() or self._token
            except KubeconfigError:
                if not self._token:
                    raise
            if not self._token:
                raise KubeconfigError(f"The kubeconfig's tokenFile {path} is empty.")
        return self._token


def _client_certificate(user: AuthInfo) -> bytes:
    if not user.has_certificate:
        return b""
    certificate = read_pem("client-certificate", user.client_certificate, user.client_certificate_data)
    return certificate + b"\n" + read_pem("client-key", user.client_key, user.client_key_data)


def _expiry(id_token: str) -> float:
    """0 if this is no JSON Web Token."""
    with contextlib.suppress(ValueError, IndexError, TypeError):
        claims = msgspec.json.decode(base64.urlsafe_b64decode(id_token.split(".")[1] + "=="), type=dict)
        return float(claims.get("exp", math.inf))
    return 0


def _oidc_token(provider: dict[str, str]) -> str:
    """The id-token, renewed if it has expired. The new tokens go into `provider`, and never into the kubeconfig."""
    if time.time() < _expiry(provider.get("id-token", "")):
        return provider["id-token"]
    from kubernetes import client, config

    provider.setdefault("client-secret", "")
    # Without an authority, the kubernetes package would not check the issuer's certificate.
    provider.setdefault("idp-certificate-authority", ssl.get_default_verify_paths().cafile or certifi.where())
    document = {
        "contexts": [{"name": "oidc", "context": {"cluster": "oidc", "user": "oidc"}}],
        "clusters": [{"name": "oidc", "cluster": {}}],
        "users": [{"name": "oidc", "user": {"auth-provider": {"name": "oidc", "config": provider}}}],
    }
    cause = ""
    try:
        config.kube_config.KubeConfigLoader(document, "oidc").load_and_set(client.Configuration())
    except Exception as error:
        cause = f" ({type(error).__name__})"
    if time.time() >= _expiry(provider.get("id-token", "")):
        raise KubeconfigError(f"The kubeconfig has no valid OIDC id-token, and cannot get one{cause}. Sign in again.")
    return provider["id-token"]


_sources: dict[str, CredentialSource] = {}


def source_for(config: ClientConfig) -> CredentialSource:
    """The same source for as long as the kubeconfig says the same, so that reconnecting runs no plug-in."""
    return _sources.setdefault(digest(config), CredentialSource(config))
