import signal
import sys
import threading
from typing import Any

from django.core.management import BaseCommand

from koordui import heap
from koordui.cluster.models import Cluster
from koordui.cluster.watcher import watch


class Command(BaseCommand):
    help = "Keep koordui's copy of each cluster up to date, until SIGINT or SIGTERM. A second watcher is a standby."
    requires_system_checks = []

    def handle(self, *args: Any, **options: Any) -> None:
        # While one thread decodes a list, another waits this long for the GIL after each read and each query.
        sys.setswitchinterval(0.001)
        shutdown = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: shutdown.set())
        heap.trim_regularly()
        clusters = Cluster.objects.filter(configured=True)
        threads = [threading.Thread(target=watch, args=(cluster.pk, shutdown)) for cluster in clusters]
        for thread in threads:
            thread.start()
        shutdown.wait()
        for thread in threads:
            thread.join()
