from django.contrib.auth.models import Group, User
from django.db import models
from django.db.models import Q

from koordui.cluster.models import Cluster


class Role(models.IntegerChoices):
    """Each role includes those before it."""

    VIEWER = 1
    EDITOR = 2
    ADMIN = 3


class Grant(models.Model):
    """A role for a user or a group: on everything, on one cluster, or on one quota and its descendants."""

    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="grants")
    group = models.ForeignKey(Group, models.CASCADE, null=True, blank=True, related_name="grants")
    role = models.IntegerField(choices=Role)
    cluster = models.ForeignKey(Cluster, models.CASCADE, null=True, blank=True, related_name="+")
    quota = models.CharField(max_length=253, default="", blank=True)
    within = models.CharField(max_length=253, default="", blank=True)
    """If the admin of a subtree gave it, that subtree. The grant counts only while `quota` is inside."""

    class Meta:
        constraints = [
            models.CheckConstraint(condition=Q(user=None) ^ Q(group=None), name="one_grantee"),
            models.CheckConstraint(condition=Q(quota="") | ~Q(cluster=None), name="subtree_has_cluster"),
        ]

    def __str__(self) -> str:
        return f"the {self.get_role_display().lower()} role of {self.user or self.group}"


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


class Attempt(models.Model):
    """A password that was wrong, or is being checked."""

    time = models.DateTimeField(auto_now_add=True, db_index=True)
    name = models.CharField(max_length=64)
    """A keyed digest, since people type passwords into the field for the name."""
    address = models.TextField()

    def __str__(self) -> str:
        return f"attempt from {self.address}"
