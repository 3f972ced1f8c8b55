from typing import Any

from django.apps import apps
from django.contrib.auth.models import Group, User
from django.db import models
from django.db.models import Exists, OuterRef, Q, Value
from django.db.models.functions import Concat
from django.utils import timezone

from koordui.cluster.models import Cluster, ClusterRow


class Role(models.IntegerChoices):
    """Each role may do everything that the roles before it may do."""

    VIEWER = 1
    EDITOR = 2
    ADMIN = 3


class QuotaIdentity(ClusterRow):
    """One quota, even if it is moved, or deleted and created again.

    A name can be reused for another quota, so roles, usage and history belong to the identity and not to the name.
    `quotas.reconcile.identities` keeps these rows. Unlike the mirror, they cannot be rebuilt from the cluster.
    """

    name = models.TextField()
    key = models.TextField()
    """The name itself for the first quota of that name, then ``name~2`` and so on."""
    parent_key = models.TextField(null=True)  # noqa: DJ001
    """The key of its parent or last parent. It is empty at the top level, and None if koordui does not know it."""
    current = models.BooleanField(default=False)
    """Whether the name means this quota. A deleted quota keeps its name until another takes it."""
    uid = models.TextField(default="")
    """The UID of its latest ElasticQuota object."""
    namespaces = models.JSONField(default=list)
    """The namespaces of its ElasticQuota objects. It is empty if the quota is deleted, or only proposed."""
    created = models.DateTimeField(default=timezone.now)
    deleted = models.DateTimeField(null=True)
    """If it is deleted, the last time that it was known to exist."""
    returned = models.DateTimeField(null=True)
    """When it was created again, if koordui recognised it only by its name and parent."""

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
        """The quota that has this name now. For a name that was never used, it returns an unsaved identity."""
        return cls.objects.filter(cluster=cluster, name=name, current=True).first() or cls(name=name, key=name)


class GrantQuerySet(models.QuerySet["Grant"]):
    def held_by(self, user: User) -> "GrantQuerySet":
        """The user's own grants, and those of their groups."""
        return self.filter(Q(user=user) | Q(group__user=user))

    def with_lapsed(self) -> "GrantQuerySet":
        """Annotate ``lapsed``: the quota was replaced, or has left the subtree of the admin who granted the role."""
        subtree = Concat(Value("/"), OuterRef("within"), Value("/"), output_field=models.TextField())
        # The model is looked up by name, because the quotas app imports this one.
        quotas = apps.get_model("quotas.Quota").objects
        inside = Exists(quotas.filter(cluster=OuterRef("cluster"), name=OuterRef("quota"), path__contains=subtree))
        return self.annotate(lapsed=Q(replaced=True) | ~Q(inside, within="", _connector=Q.OR))

    def lapsed(self) -> "GrantQuerySet":
        return self.with_lapsed().filter(Q(lapsed=True))


class Grant(models.Model):
    """A role for a user or a group: on everything, on one cluster, or on one quota and its descendants."""

    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="grants")
    group = models.ForeignKey(Group, models.CASCADE, null=True, blank=True, related_name="grants")
    role = models.IntegerField(choices=Role)
    cluster = models.ForeignKey(Cluster, models.CASCADE, null=True, blank=True, related_name="+")
    quota = models.CharField(max_length=253, default="", blank=True)
    within = models.CharField(max_length=253, default="", blank=True)
    """If the admin of a subtree granted it, the root of that subtree. The role applies only while `quota` is in it."""
    quota_key = models.TextField(default="")
    within_key = models.TextField(default="")
    """The `QuotaIdentity.key` of `quota` and of `within` at the time when the role was granted."""
    replaced = models.BooleanField(default=False)
    """Another quota now has one of those two names, so the role has lapsed."""

    objects = GrantQuerySet.as_manager()

    class Meta:
        constraints = [
            models.CheckConstraint(condition=Q(user=None) ^ Q(group=None), name="one_grantee"),
            models.CheckConstraint(condition=Q(quota="") | ~Q(cluster=None), name="subtree_has_cluster"),
        ]

    def __str__(self) -> str:
        return f"the {self.get_role_display().lower()} role of {self.holder}"

    def save(self, **options: Any) -> None:
        if self.cluster and self.quota and not self.quota_key:
            self.quota_key = QuotaIdentity.of(self.cluster, self.quota).key
        super().save(**options)

    @property
    def holder(self) -> User | Group | None:
        return self.user or self.group

    @property
    def target(self) -> str:
        """What the role is on, in words."""
        if self.quota:
            return f"{self.quota} in {self.cluster}"
        return f"cluster {self.cluster}" if self.cluster else "everything"

    @property
    def role_name(self) -> str:
        """The role as REST and the audit history spell it."""
        return Role(self.role).name.lower()


class Token(models.Model):
    """An API token. Only its digest is stored."""

    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True)
    read_only = models.BooleanField(default=False)
    created = models.DateTimeField(auto_now_add=True)
    expires = models.DateTimeField()
    last_used = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.name

    @property
    def expired(self) -> bool:
        return self.expires <= timezone.now()


class LoginAttempt(models.Model):
    """A sign-in whose password was wrong, or is still being checked. `login_throttle` counts these."""

    time = models.DateTimeField(auto_now_add=True, db_index=True)
    name = models.CharField(max_length=64)
    """A keyed digest of the username, because people sometimes type their password into that field."""
    address = models.TextField()

    def __str__(self) -> str:
        return f"attempt from {self.address}"
