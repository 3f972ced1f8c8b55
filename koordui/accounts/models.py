from typing import Any

from django.contrib.auth.models import Group, User
from django.db import models
from django.db.models import Q
from django.utils import timezone

from koordui.cluster.models import Cluster, ClusterRow


class Role(models.IntegerChoices):
    """Each role includes those before it."""

    VIEWER = 1
    EDITOR = 2
    ADMIN = 3


class QuotaIdentity(ClusterRow):
    """One quota, through all its moves and returns. Roles, usage and history belong to this, and not to a name.

    `quotas.reconcile.identities` keeps these rows. Unlike the mirror, they cannot be rebuilt from the cluster.
    """

    name = models.TextField()
    key = models.TextField()
    """The name itself for the first quota of that name, then ``name~2`` and so on."""
    parent_key = models.TextField(null=True)  # noqa: DJ001
    """Where it is, or last was. It is empty at the top level, and None if koordui does not know."""
    current = models.BooleanField(default=False)
    """Whether the name means this quota. A deleted quota keeps its name until another takes it."""
    uid = models.TextField(default="")
    """Of its latest object."""
    namespaces = models.JSONField(default=list)
    """Where its objects are now. There is none once it is deleted, or while it is only proposed."""
    created = models.DateTimeField(default=timezone.now)
    deleted = models.DateTimeField(null=True)
    """If it is gone, the last time that it was known to exist."""
    returned = models.DateTimeField(null=True)
    """When its latest object appeared, if only the parent showed that object to be this quota."""

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "key"], name="one_quota_key")]
        indexes = [models.Index(fields=["cluster", "name"]), models.Index(fields=["cluster", "parent_key"])]

    def __str__(self) -> str:
        return self.key

    @staticmethod
    def name_in(key: str) -> str:
        return key.partition("~")[0]

    @classmethod
    def of(cls, cluster: Cluster, name: str) -> "QuotaIdentity":
        """The quota that a name means now. If no quota has had the name, that is the first one to get it."""
        return cls.objects.filter(cluster=cluster, name=name, current=True).first() or cls(name=name, key=name)


class Grant(models.Model):
    """A role for a user or a group: on everything, on one cluster, or on one quota and its descendants."""

    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="grants")
    group = models.ForeignKey(Group, models.CASCADE, null=True, blank=True, related_name="grants")
    role = models.IntegerField(choices=Role)
    cluster = models.ForeignKey(Cluster, models.CASCADE, null=True, blank=True, related_name="+")
    quota = models.CharField(max_length=253, default="", blank=True)
    within = models.CharField(max_length=253, default="", blank=True)
    """If the admin of a subtree gave it, that subtree. The grant counts only while `quota` is inside."""
    quota_key = models.TextField(default="")
    within_key = models.TextField(default="")
    """The `QuotaIdentity.key` that `quota` and `within` stood for when the role was granted."""
    replaced = models.BooleanField(default=False)
    """Another quota now has one of those two names, so the role has lapsed."""

    class Meta:
        constraints = [
            models.CheckConstraint(condition=Q(user=None) ^ Q(group=None), name="one_grantee"),
            models.CheckConstraint(condition=Q(quota="") | ~Q(cluster=None), name="subtree_has_cluster"),
        ]

    def __str__(self) -> str:
        return f"the {self.get_role_display().lower()} role of {self.user or self.group}"

    def save(self, **options: Any) -> None:
        if self.cluster and self.quota and not self.quota_key:
            self.quota_key = QuotaIdentity.of(self.cluster, self.quota).key
        super().save(**options)


class Token(models.Model):
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True)
    read_only = models.BooleanField(default=False)
    created = models.DateTimeField(auto_now_add=True)
    expires = models.DateTimeField()
    last_used = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.name


class LoginAttempt(models.Model):
    """A password that was wrong, or is being checked."""

    time = models.DateTimeField(auto_now_add=True, db_index=True)
    name = models.CharField(max_length=64)
    """A keyed digest, since people type passwords into the field for the name."""
    address = models.TextField()

    def __str__(self) -> str:
        return f"attempt from {self.address}"
