"""Which clusters the server is configured with, and the credentials for each.

The kubernetes package is imported only when it is used, since the web processes never need it.
"""

import os
import re
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import transaction

from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem

IN_CLUSTER = "in-cluster"


def _invalid(message: str) -> Invalid:
    return Invalid([Problem("kubeconfig", "", "", message)])


def contexts() -> list[str]:
    from kubernetes import config

    if not any(Path(file).expanduser().exists() for file in settings.KUBECONFIG.split(os.pathsep)):
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            return [""]
        raise _invalid(
            f"There is no kubeconfig at {settings.KUBECONFIG}. Name one with --kubeconfig, or run `koordui demo`."
        )
    try:
        merged = config.kube_config.KubeConfigMerger(settings.KUBECONFIG).config.value
        known = [context["name"] for context in merged["contexts"]]
    except Exception as error:
        # The parser's own message can quote a line of the file, and with it a credential.
        raise _invalid(f"{settings.KUBECONFIG} is not a kubeconfig with contexts. Check it with kubectl.") from error
    chosen: list[str] = settings.CONTEXTS or [merged.get("current-context")]
    for context in chosen:
        if context not in known:
            lacks = f"no context {context!r}" if context else "no current context"
            raise _invalid(
                f"{settings.KUBECONFIG} has {lacks}. Choose one of these with --context: {', '.join(known)}."
            )
    return chosen


def cluster_name(context: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", context).strip("-.") or IN_CLUSTER


def register_clusters() -> list[Cluster]:
    """Store the configured clusters. A cluster that is no longer configured is hidden, and keeps its data."""
    named: dict[str, str] = {}
    for context in contexts():
        if (other := named.setdefault(cluster_name(context), context)) != context:
            raise _invalid(
                f"The contexts {other!r} and {context!r} would have the same name in URLs. Rename one of them."
            )
    with transaction.atomic():
        Cluster.objects.exclude(name__in=named).update(configured=False)
        return [
            Cluster.objects.update_or_create(name=name, defaults={"context": context, "configured": True})[0]
            for name, context in named.items()
        ]


def load(context: str) -> Any:
    """Read the client configuration for a context from the kubeconfig. Nothing is cached."""
    from kubernetes import client, config

    configuration = client.Configuration()
    if context:
        config.load_kube_config(settings.KUBECONFIG, context, configuration, persist_config=False)
    else:
        config.load_incluster_config(configuration)
    return configuration
