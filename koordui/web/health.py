from django.contrib.auth.decorators import login_not_required
from django.db import Error, connection
from django.http import HttpRequest, JsonResponse

from koordui.web.outages import is_full


@login_not_required
def healthz(request: HttpRequest) -> JsonResponse:
    """Whether this process can serve. It is open to anyone, so it says nothing of any cluster."""
    if is_full():
        return JsonResponse({"status": "the disk is full"}, status=503)
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except Error:
        return JsonResponse({"status": "the database is unreachable"}, status=503)
    return JsonResponse({"status": "ok"})
