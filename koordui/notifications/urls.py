from django.urls import include, path
from rest_framework.routers import SimpleRouter

from koordui.notifications import api, views

_router = SimpleRouter()
_router.register("destinations", api.DestinationViewSet, "api-destination")

urlpatterns = [
    path("notifications/", views.subscription, name="notifications"),
    path("access/destinations/", views.destination_list, name="destinations"),
    path("access/destinations/new/<slug:kind>/", views.new_destination, name="destination-new"),
    path("access/destinations/<int:pk>/", views.destination_detail, name="destination"),
    path("api/v1/notifications/", api.SubscriptionView.as_view(), name="api-notifications"),
    path("api/v1/notifications/test/", api.SubscriptionTestView.as_view(), name="api-notifications-test"),
    path("api/v1/", include(_router.urls)),
]
