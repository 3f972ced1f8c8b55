"""Which clusters the server is configured with, their names, and the client configuration of each."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from django.conf import settings
from django.db import transaction

from koordui.cluster.clientcmd import AuthInfo, ClientConfig, ClusterInfo, KubeconfigError, MergedKubeconfig
from koordui.cluster.models import Cluster
from koordui.core.digests import digest

IN_CLUSTER = "in-cluster"


def _files() -> list[Path]:
    return [Path(os.path.expanduser(file)) for file in settings.KUBECONFIG.split(os.pathsep) if file]


def contexts() -> list[str]:
    """The contexts to serve. An empty name stands for the pod's service account. Raises Invalid."""
    merged, has_file = MergedKubeconfig(_files()), any(file.exists() for file in _files())
    is_unconfigured = not has_file or not (merged.contexts or merged.current_context or settings.CONTEXTS)
    if is_unconfigured and "KUBERNETES_SERVICE_HOST" in os.environ:
        return [""]
    if not has_file:
        raise KubeconfigError(
            f"There is no kubeconfig at {settings.KUBECONFIG}. Name one with --kubeconfig, or run `koordui demo`."
        )
    if not merged.contexts:
        raise KubeconfigError(f"{settings.KUBECONFIG} is not a kubeconfig with contexts. Check it with kubectl.")
    chosen: list[str] = settings.CONTEXTS or [merged.current_context]
    for context in chosen:
        if not context or context not in merged.contexts:
            lacks = f"no context {context!r}" if context else "no current context"
            raise KubeconfigError(
                f"{settings.KUBECONFIG} has {lacks}. Choose one of these with --context: {', '.join(merged.contexts)}."
            )
    return chosen


def _slug(context: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", context).strip("-.") if context else IN_CLUSTER


def cluster_names(chosen: list[str], stored: Iterable[Cluster]) -> dict[str, str]:
    """The contexts, by the name that each has in URLs. A stored cluster keeps its name. Raises Invalid."""
    kept = {cluster.context: cluster.name for cluster in stored}
    claims = {context: _slug(context) for context in chosen} | kept
    named: dict[str, str] = {}
    for context in chosen:
        name = claims[context]
        rivals = [other for other, claimed in claims.items() if claimed == name and other != context]
        # Names in another script can differ in nothing but the letters that a slug leaves out.
        if context not in kept and (not name or any(not (context + rival).isascii() for rival in rivals)):
            name = f"{name or 'cluster'}-{digest(context)[:8]}"
        if (other := named.setdefault(name, context)) != context:
            raise KubeconfigError(
                f"The contexts {other!r} and {context!r} would have the same name in URLs. Rename one of them."
            )
    return named


def register_clusters() -> list[Cluster]:
    """Store the configured clusters. A cluster that is no longer configured is hidden, and keeps its data."""
    with transaction.atomic():
        named = cluster_names(contexts(), Cluster.objects.all())
        Cluster.objects.exclude(name__in=named).update(configured=False)
        return [
            Cluster.objects.update_or_create(name=name, defaults={"context": context, "configured": True})[0]
            for name, context in named.items()
        ]


def load(context: str) -> ClientConfig:
    """Read the client configuration for a context. Nothing is cached. Raises KubeconfigError."""
    return MergedKubeconfig(_files()).client_config(context) if context else _in_cluster_config()


def _in_cluster_config() -> ClientConfig:
    # Imported here, since it takes 40 MB that most processes never need.
    from kubernetes import client
    from kubernetes.config import ConfigException, incluster_config

    configuration = client.Configuration()
    try:
        incluster_config.load_incluster_config(configuration)
    except (ConfigException, OSError) as error:
        raise KubeconfigError(f"The pod's service account cannot be used: {error}") from error
    return ClientConfig(
        ClusterInfo(server=configuration.host, certificate_authority=configuration.ssl_ca_cert),
        AuthInfo(token_file=incluster_config.SERVICE_TOKEN_FILENAME),
    )
