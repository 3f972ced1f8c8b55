import pytest

from koordui.cluster.models import WorkItem
from koordui.db.bulk import BATCH, upsert

KEY = ("cluster_id", "reconciler", "topic", "key")


@pytest.mark.parametrize("count", [0, 1, 39, 40, 41, BATCH, 2 * BATCH + 3])
def test_upsert_stores_every_row_and_the_last_one_of_a_key_counts(cluster, count):
    def rows(*versions):
        return [(cluster.pk, "r", "t", f"%s-{number}", number + more) for number in range(count) for more in versions]

    for versions in [0], [1, 2]:
        upsert(WorkItem, KEY, ("version",), rows(*versions))
        stored = WorkItem.objects.filter(reconciler="r").values_list(*KEY, "version")
        assert sorted(stored) == sorted(rows(versions[-1]))
